"""What the families with recurrent layers share."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.parameter import Floats, Parameter, constant, picked
from trtstack_builder.graph.splits import Layout, by_outputs, declare_split
from trtstack_builder.limits import CONVOLUTION_TAPS, STATE_MULTIPLE
from trtstack_builder.models.blocks import Block
from trtstack_builder.models.decoder import Decoder
from trtstack_builder.models.network import Dimensions, Network, RecurrentSizes
from trtstack_builder.models.windows import FULL
from trtstack_builder.operations.convolution import Convolution


@dataclass(frozen=True, kw_only=True)
class HybridDecoder(Decoder):
    """Its `layers` only give sizes: they pair its attention with each kind of MLP that it has."""

    blocks: Sequence[Block]  # the checkpoint's layers
    sizes: RecurrentSizes | None  # None if all of them attend
    expert_input_size: int = 0

    def through_layers(self, net: Network, x: ir.Value) -> ir.Value:
        for index, block in enumerate(self.blocks):
            net.parts_for_heads.layer_inputs.append(x)
            x = block(net, f"model.layers.{index}", x)
        return x

    def dimensions(self, max_seq_len: int | None) -> Dimensions:
        return dataclasses.replace(
            super().dimensions(max_seq_len),
            num_layers=len(self.blocks),
            recurrent=self.sizes,
            expert_input_size=self.expert_input_size,
        )


@dataclass(frozen=True)
class RecurrentLayer:
    """A Layer with a mixer, under that name, in the attention's place."""

    norm: Block
    mixer_name: str
    mixer: Block
    mlp: Block

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        y = self.norm(net, f"{name}.input_layernorm", x)
        x = net.add(x, self.mixer(net, f"{name}.{self.mixer_name}", y))
        y = self.norm(net, f"{name}.post_attention_layernorm", x)
        return net.add(x, self.mlp(net, f"{name}.mlp", y))


def require_attention(config: Config, field: str, kinds: Collection[str]) -> None:
    if FULL not in kinds:
        raise config.error(field, "is not supported: at least one layer must have attention")


def state_size(config: Config, field: str) -> int:
    if (size := config.size(field)) % STATE_MULTIPLE:
        raise config.error(field, f"must be a multiple of {STATE_MULTIPLE}")
    return size


def convolve(
    net: Network,
    name: str,
    x: ir.Value,
    columns: NDArray[np.intp],
    layout: Layout,
    *,
    taps: int,
    bias: bool,
    activation: str,
) -> ir.Value:
    """`columns` has the checkpoint's channel for each column of x."""
    width = len(columns)
    weight = net.stored(f"{name}.weight", (width, 1, taps))

    def tap(index: int) -> Parameter:
        def read_rows(start: int, stop: int) -> Floats:
            return weight.read_rows(0, width)[:, 0, index].take(columns[start:stop])

        own = f"{name}.tap{index}"
        return Parameter(own, (width,), read_rows) if index >= 0 else constant(own, width, 0)

    def vector(parameter: Parameter) -> ir.Value:
        return declare_split(net.constant(parameter), by_outputs(*layout))

    stored = net.stored(f"{name}.bias", (width,)) if bias else None
    return net.apply(
        Convolution,
        name,
        x,
        bias=None if stored is None else vector(picked(f"{name}.bias", stored, columns)),
        taps=[vector(tap(index)) for index in range(taps - CONVOLUTION_TAPS, taps)],
        activation=activation,
    )
