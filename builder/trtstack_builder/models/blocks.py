"""The blocks of which families compose layers. Each emits itself under a checkpoint's name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.splits import QKV, WHOLE, by_inputs, by_outputs
from trtstack_builder.models.network import ACTIVATIONS, Network
from trtstack_builder.models.rope import Rope

MAX_EXPERTS = 1024

Block = Callable[[Network, str, ir.Value], ir.Value]


@dataclass(frozen=True)
class RmsNorm:
    config: Config
    offset: float = 0.0  # added to the stored scale

    def __call__(self, net: Network, name: str, x: ir.Value, *, of_heads: bool = False) -> ir.Value:
        emit = net.head_norm if of_heads else net.rms_norm
        return emit(name, x, self.config.positive("rms_norm_eps", 1e-6), self.offset)


@dataclass(frozen=True)
class SelfAttention:
    rope: Rope | None
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: RmsNorm | None = None  # of each head of Q and K
    scale: float | None = None  # of the scores, in place of 1 / sqrt(head size)
    cap: float | None = None

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        q, k, v = self.project(net, name, x)
        if norm := self.head_norm:
            q = norm(net, f"{name}.q_norm", q, of_heads=True)
            k = norm(net, f"{name}.k_norm", k, of_heads=True)
        if self.rope:
            q, k = net.rotate(q, self.rope), net.rotate(k, self.rope)
        y = net.attention(name, q, k, v, window=self.window, scale=self.scale, cap=self.cap)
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

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        activation = self.config.choice("hidden_act", ACTIVATIONS, "silu")
        gate, up = self.project(net, name, x)
        y, width = net.multiply(net.activate(activation, gate), up), net.dims.hidden_size
        return net.linear(f"{name}.down_proj", y, width, by_inputs("mlp"), bias=self.bias)

    def project(self, net: Network, name: str, x: ir.Value) -> Sequence[ir.Value]:
        names, width = (f"{name}.gate_proj", f"{name}.up_proj"), net.dims.intermediate_size
        return [net.linear(each, x, width, by_outputs("mlp"), bias=self.bias) for each in names]


@dataclass(frozen=True)
class Mixture:
    """Routed experts. All of a model's mixtures have the same sizes."""

    config: Config
    num_experts: int
    top_k: int
    width: int  # of each expert
    normalize: bool  # whether the chosen experts' weights are rescaled to sum to 1

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        activation = self.config.choice("hidden_act", ACTIVATIONS, "silu")
        scores = net.linear(f"{name}.gate", x, self.num_experts, WHOLE, bias=False)
        return net.experts(f"{name}.experts", x, scores, activation, normalize=self.normalize)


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
