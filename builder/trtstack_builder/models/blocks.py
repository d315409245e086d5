"""The blocks of which families compose layers. Each emits itself under a checkpoint's name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.splits import QKV, Dimension, by_inputs, by_outputs
from trtstack_builder.models.network import ACTIVATIONS, Network
from trtstack_builder.models.rope import Rope

Block = Callable[[Network, str, ir.Value], ir.Value]


@dataclass(frozen=True)
class RmsNorm:
    config: Config
    offset: float = 0.0  # added to the stored scale
    has_scale: bool = True

    @property
    def epsilon(self) -> float:
        return self.config.positive("rms_norm_eps", 1e-6)

    def __call__(self, net: Network, name: str, x: ir.Value, *, of_heads: bool = False) -> ir.Value:
        emit = net.head_norm if of_heads else net.rms_norm
        return emit(name, x, self.epsilon, self.offset if self.has_scale else None)


@dataclass(frozen=True)
class SelfAttention:
    rope: Rope | None
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: RmsNorm | None = None  # of each head of Q and K
    scale: float | None = None  # of the scores, in place of 1 / sqrt(head size)
    cap: float | None = None
    position_scale: tuple[float, int] | None = None  # of Q: `scale_by_position`'s beta and period
    position_offset: int = 0
    whole_norm: RmsNorm | None = None  # of all of Q, and of all of K
    is_chunked: bool = False  # whether the window starts at a multiple of its size
    has_sinks: bool = False
    cache: int | None = None  # see Network.attention

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        q, k, v = self.project(net, name, x)
        if norm := self.head_norm or self.whole_norm:
            q = norm(net, f"{name}.q_norm", q, of_heads=not self.whole_norm)
            k = norm(net, f"{name}.k_norm", k, of_heads=not self.whole_norm)
        if self.rope:
            q, k = net.rotate(q, self.rope), net.rotate(k, self.rope)
        if self.position_scale:
            q = net.scale_by_position(q, *self.position_scale, self.position_offset)
        sinks = net.vector(f"{name}.sinks", net.dims.num_heads) if self.has_sinks else None
        y = net.attention(
            name,
            q,
            k,
            v,
            window=self.window,
            scale=self.scale,
            cap=self.cap,
            sinks=sinks,
            is_chunked=self.is_chunked,
            cache=self.cache,
        )
        width = net.dims.hidden_size
        return net.linear(f"{name}.o_proj", y, width, by_inputs("heads"), bias=self.output_bias)

    def project(self, net: Network, name: str, x: ir.Value) -> Sequence[ir.Value]:
        return [
            net.linear(f"{name}.{part}_proj", x, width, by_outputs(heads), bias=self.qkv_bias)
            for part, width, heads in zip("qkv", net.dims.qkv_widths, QKV, strict=True)
        ]


@dataclass(frozen=True)
class GatedMlp:
    config: Config
    bias: bool = False
    is_shared: bool = False  # whether it has the model's second width, as a shared expert does

    @property
    def dimension(self) -> Dimension:
        return "shared_mlp" if self.is_shared else "mlp"

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        activation = self.config.choice("hidden_act", ACTIVATIONS, "silu")
        gate, up = self.project(net, name, x)
        y, width = net.multiply(net.activate(activation, gate), up), net.dims.hidden_size
        return net.linear(f"{name}.down_proj", y, width, by_inputs(self.dimension), bias=self.bias)

    def project(self, net: Network, name: str, x: ir.Value) -> Sequence[ir.Value]:
        width = net.dims.shared_expert_size if self.is_shared else net.dims.intermediate_size
        names, split = (f"{name}.gate_proj", f"{name}.up_proj"), by_outputs(self.dimension)
        return [net.linear(each, x, width, split, bias=self.bias) for each in names]


@dataclass(frozen=True)
class Layer:
    """Attention and then the MLP add to the residual, each after a norm."""

    norm: Block
    attention: SelfAttention
    mlp: Block

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        y = self.norm(net, f"{name}.input_layernorm", x)
        x = net.add(x, self.attention(net, f"{name}.self_attn", y))
        y = self.norm(net, f"{name}.post_attention_layernorm", x)
        return net.add(x, self.mlp(net, f"{name}.mlp", y))
