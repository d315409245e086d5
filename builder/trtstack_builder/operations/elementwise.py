"""What no fusion took in. It does one of the steps declared here; a plan may chain them."""

from collections.abc import Sequence
from operator import add, mul

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g
from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.attention import (
    position_scale_fields,
    rope_fields,
    scaled_by_position,
    turns,
)
from trtstack_builder.operations.operation import (
    Fields,
    Flow,
    Input,
    Operation,
    Plan,
    Setting,
    layout_of,
)


class Elementwise(Operation):
    keeps_layout = True
    x = Input[ir.Value]()
    positions = Input[ir.Value | None]()
    frequencies = Input[ir.Value | None]()  # these seven rotate each head, as Attention does
    long_frequencies = Input[ir.Value | None]()
    rope_magnitude = Setting[float]()
    rope_axes = Setting[Sequence[int] | None]()
    max_short_length = Setting[int]()
    head_size = Setting[int]()
    interleaved = Setting[int | None]()  # whether neighbours pair up, in place of the two halves
    position_beta = Setting[float | None]()  # times 1 + beta * ln(1 + position // period)
    position_period = Setting[int]()
    position_offset = Setting[int | None]()  # added to the position there
    scale = Setting[float | None]()
    gains = Input[ir.Value | None]()  # a vector that multiplies
    factor = Input[ir.Value | None]()  # an activation that does
    addend = Input[ir.Value | None]()
    bias = Input[ir.Value | None]()
    activation = Setting[str | None]()
    soft_cap = Setting[float | None]()

    @property
    def is_row_wise(self) -> bool:  # type: ignore[override]
        return self.positions is None

    def plan_fields(self, plan: Plan) -> Fields:
        rope, heads = rope_fields(self, plan), {"head_size": self.head_size}
        return {
            "op": "elementwise",
            "rotation": rope and heads | {"rope": rope, "interleaved": bool(self.interleaved)},
            "position_scale": position_scale_fields(self),
            "scale": self.scale,
            "gains": plan.constant(self.gains),
            "factor": self.factor,
            "addend": self.addend,
            "bias": plan.constant(self.bias),
            "activation": self.activation,
            "soft_cap": self.soft_cap,
            "input": self.x,
        }

    def flow(self) -> Flow:
        if self.addend is not None and _is_own_part(self.x) and _is_own_part(self.addend):
            return Flow(is_partial=True, partial_inputs=(self.x, self.addend))  # one sum for both
        return Flow(reads=layout_of(self.x), writes=layout_of(self.x))

    def rotation(self) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float32]]:
        """Each column's frequency, its partner, and the sign of that one's share: 0 if unturned."""
        assert self.frequencies is not None
        pairs, columns = g.width_of(self.frequencies), np.arange(g.width_of(self.x), dtype=np.int32)
        place, distance = columns % self.head_size, 1 if self.interleaved else pairs
        signs = np.where(place // distance % 2, 1, -1) * (place < 2 * pairs)
        frequency = (place // 2 if self.interleaved else place) % pairs
        return frequency, (columns - signs * distance).astype(np.int32), signs.astype(np.float32)

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        put, y = math.put, values[self.x]
        if self.frequencies is not None:
            (pairs, partners, signs), (cos, sin) = self.rotation(), turns(self, y.shape[1])
            own, others = np.where(signs, cos[:, pairs], np.float32(1)), sin[:, pairs] * signs
            y = y * put(own) + y[..., put(partners)] * put(others)
        y = scaled_by_position(self, math, y) * (1 if self.scale is None else self.scale)
        operands = self.gains, self.factor, self.addend, self.bias
        for combine, other in zip((mul, mul, add, add), operands, strict=True):
            if other is not None:
                y = combine(y, values[other] if other in values else math.weight(other))
        y = math.activated(y, self.activation or "identity", gated=False)
        return [math.capped(y, self.soft_cap)]


def _is_own_part(x: ir.Value) -> bool:
    """Whether it is a rank's part of a sum, and has one reader."""
    producer = x.producer()
    return len(x.uses()) == 1 and isinstance(producer, Operation) and producer.flow().is_partial
