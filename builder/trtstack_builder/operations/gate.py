"""x * activation(gate), with an RMS norm of each run of columns before or after the product."""

import onnx_ir as ir

from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.operation import (
    Fields,
    Flow,
    Input,
    Operation,
    Plan,
    Setting,
    layout_of,
)


class Gate(Operation):
    is_row_wise = keeps_layout = True
    x = Input[ir.Value]()
    gate = Input[ir.Value]()
    norm_scale = Input[ir.Value | None]()  # as wide as x; the last three settings go with it
    activation = Setting[str]()
    is_scalar = Setting[int | None]()  # whether the gate is one number for a whole row
    norm_size = Setting[int]()
    epsilon = Setting[float]()
    norm_follows_gate = Setting[int | None]()

    def plan_fields(self, plan: Plan) -> Fields:
        norm = self.norm_scale and {
            "size": self.norm_size,
            "scale": plan.constant(self.norm_scale),
            "epsilon": self.epsilon,
            "follows_gate": bool(self.norm_follows_gate),
        }
        return {
            "op": "gate",
            "activation": self.activation,
            "norm": norm,
            "is_scalar": bool(self.is_scalar) or None,
            "input": self.x,
            "gate": self.gate,
        }

    def flow(self) -> Flow:
        return Flow(reads=None if self.is_scalar else layout_of(self.x), writes=layout_of(self.x))

    def is_routed_by(self, value: ir.Value) -> bool:
        return bool(self.is_scalar) and value is self.gate

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        x, gate = values[self.x], math.activated(values[self.gate], self.activation, gated=False)
        if self.norm_scale is None:
            return [x * gate]
        before, after = (gate, 1) if self.norm_follows_gate else (1, gate)
        normed = math.rms_norm((x * before).reshape(-1, self.norm_size), None, self.epsilon)
        return [normed.reshape(x.shape) * math.weight(self.norm_scale) * after]
