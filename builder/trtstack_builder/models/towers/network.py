"""The operations from which a vision tower is assembled. No rank splits it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.parameter import Floats, Parameter, from_array
from trtstack_builder.graph.splits import WHOLE
from trtstack_builder.models.network import ACTIVATIONS, Network
from trtstack_builder.operations import Columns, Elementwise, Linear
from trtstack_builder.operations.clip import Clip
from trtstack_builder.operations.columns import Piece
from trtstack_builder.operations.encoder_attention import (
    HEAD_MULTIPLE,
    MAX_HEAD_SIZE,
    EncoderAttention,
)
from trtstack_builder.operations.image_input import ImageInput
from trtstack_builder.operations.merge_rows import MergeRows

CHANNELS = 3
PATCH_PROJECTION = "patches.projection"
WIDTH_MULTIPLE = 32  # that every target's matrices take


def padded_width(width: int) -> int:
    return width + -width % WIDTH_MULTIPLE


def head_size_of(config: Config, heads_field: str, head_size: int | None = None) -> int:
    heads, hidden = config.size(heads_field), config.size("hidden_size")
    if hidden % WIDTH_MULTIPLE:
        raise config.error("hidden_size", f"must be a multiple of {WIDTH_MULTIPLE}")
    size = head_size or hidden // heads
    if size * heads != hidden or size % HEAD_MULTIPLE or size > MAX_HEAD_SIZE:
        problem = f"must make heads of a multiple of {HEAD_MULTIPLE}, up to {MAX_HEAD_SIZE}"
        raise config.error(heads_field, problem)
    return size


def derived(whole: Parameter, dims: Sequence[int], change: Callable[[Floats], Floats]) -> Parameter:
    """For a small tensor, which is read whole."""

    def read_rows(start: int, stop: int) -> Floats:
        return change(whole.read_rows(0, whole.rows)).reshape(dims)[start:stop]

    return Parameter(str(whole.name), dims, read_rows)


def _padded(whole: Parameter, dims: Sequence[int]) -> Parameter:
    """With zeros."""

    def read_rows(start: int, stop: int) -> Floats:
        rows = np.zeros((stop - start, *dims[1:]), np.float32)
        if start < whole.rows:
            stored = whole.read_rows(start, min(stop, whole.rows))
            rows[tuple(map(slice, stored.shape))] = stored
        return rows

    return whole if whole.dims == tuple(dims) else Parameter(str(whole.name), dims, read_rows)


class TowerNetwork(Network):
    """Of its `dims`, which are the decoder's, only the hidden size counts."""

    def finish_with(self, features: Sequence[ir.Value]) -> ir.Graph:
        self._graph.outputs.extend(features)
        return self._graph

    def embed_patches(self, weight: Parameter, bias: str | None) -> ir.Value:
        """`weight` reads [y, x, channel]. A step's row has those, and then the position's."""
        pixels = g.activation("patches", g.TOKENS, padded_width(weight.columns))
        self.append(ImageInput(pixels.name, [pixels], first=0))
        vector = None if bias is None else self.stored(bias, (weight.rows,))
        x = self.dense(PATCH_PROJECTION, pixels, weight, vector)
        return self.apply(ImageInput, "patches.placed", x, first=g.width_of(pixels), adds=1)

    def dense(
        self, name: str, x: ir.Value, weight: Parameter, bias: Parameter | None = None
    ) -> ir.Value:
        """Its outputs are padded with zeros, as those that it reads may have been."""
        width = padded_width(weight.rows)
        matrix = self.constant(_padded(weight, (width, g.width_of(x))))
        vector = None if bias is None else self.constant(_padded(bias, (width,)))
        fields = {"weight": matrix, "bias": vector, "activation": "identity"}
        return self.apply(Linear, name, x, width=width, **fields)

    def biased(self, name: str, x: ir.Value, width: int, inputs: int | None = None) -> ir.Value:
        weight = self.stored(f"{name}.weight", (width, inputs or g.width_of(x)))
        return self.dense(name, x, weight, self.stored(f"{name}.bias", (width,)))

    def mlp(self, config: Config, up: str, down: str, x: ir.Value) -> ir.Value:
        width = config.size("intermediate_size")
        activation = config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
        y = self.activate(activation, self.biased(up, x, width))
        return self.biased(down, y, g.width_of(x), inputs=width)

    def to_decoder(self, name: str, x: ir.Value, *, bias: bool) -> ir.Value:
        return self.linear(name, x, self.dims.hidden_size, WHOLE, bias=bias)

    def clip(self, name: str, x: ir.Value) -> ir.Value:
        bounds = self.constant(self._tensors.declare_bounds(f"{name}_min", f"{name}_max"))
        return self.apply(Clip, f"{name}_clip", x, bounds=bounds)

    def turn_by_place(self, x: ir.Value, head_size: int, theta: float) -> ir.Value:
        """A head's halves pair up. The first pairs turn by the row, the rest by the column."""
        pairs = head_size // 4
        each: NDArray[np.float32] = (theta ** -(np.arange(pairs) / pairs)).astype(np.float32)
        return self.apply(
            Elementwise,
            f"{x.name}.rotated",
            x,
            positions=self.positions,
            frequencies=self.constant(from_array("rope.inverse_frequencies", np.tile(each, 2))),
            rope_magnitude=1.0,
            rope_axes=[1] * pairs + [2] * pairs,
            head_size=head_size,
        )

    def attend(
        self, name: str, parts: Sequence[ir.Value], head_size: int, scale: float | None = None
    ) -> ir.Value:
        """`parts` make up Q, K and V."""
        qkv, widths = parts[0], [g.width_of(part) for part in parts]
        if len(parts) > 1:
            qkv = g.activation(f"{name}.joined", g.TOKENS, sum(widths))
            pieces = [Piece(x, 0, widths[i], sum(widths[:i])) for i, x in enumerate(parts)]
            self.append(Columns.of(qkv, pieces, ()))
        width, scale = sum(widths) // 3, scale or 1 / math.sqrt(head_size)
        heads = width // head_size
        return self.apply(EncoderAttention, name, qkv, width=width, num_heads=heads, scale=scale)

    def merge(self, name: str, x: ir.Value, side: int, *, averages: bool = False) -> ir.Value:
        """One row for each token, whose patches make a square of that `side`."""
        count = side * side
        result = g.activation(name, g.OUTPUTS, g.width_of(x) * (1 if averages else count))
        self.append(MergeRows(name, [result], x=x, count=count, averages=int(averages)))
        return result
