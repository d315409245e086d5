"""Qwen3-Next: Gated DeltaNet in most layers, gated attention, and a gated shared expert."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.parameter import reshaped
from trtstack_builder.graph.splits import (
    STATE_QKV,
    STATE_VALUES,
    WHOLE,
    by_inputs,
    by_outputs,
    declare_split,
)
from trtstack_builder.limits import CONVOLUTION_TAPS, MAX_EXPERTS
from trtstack_builder.models.blocks import Block, GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import NAMING, decoder_family
from trtstack_builder.models.experts import Mixture
from trtstack_builder.models.family import quotient
from trtstack_builder.models.hybrid import (
    HybridDecoder,
    RecurrentLayer,
    convolve,
    require_attention,
    state_size,
)
from trtstack_builder.models.latent import kinds_of_layers
from trtstack_builder.models.network import Network, RecurrentSizes
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import FULL, MAX_LAYERS
from trtstack_builder.operations.gate import Gate
from trtstack_builder.operations.scan import Scan

DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# The layers for multi-token prediction only draft tokens.
WITH_MTP = dataclasses.replace(NAMING, buffers=NAMING.buffers + r"|^(model\.)?mtp\.")
_LINEAR = "linear_attention"
_SILU = ("silu", "swish")


@dataclass(frozen=True)
class GatedDeltaNet:
    config: Config
    sizes: RecurrentSizes

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        sizes = self.sizes
        qkv = convolve(
            net,
            f"{name}.conv1d",
            self.project_qkv(net, name, x),
            np.arange(2 * sizes.key_width + sizes.value_width),
            STATE_QKV,
            taps=self.config.size("linear_conv_kernel_dim", 4, most=CONVOLUTION_TAPS),
            bias=False,
            activation="silu",
        )
        y = net.apply(
            Scan,
            name,
            qkv,
            width=sizes.value_width,
            rates=self.project_rates(net, name, x),
            log_decay=net.vector(f"{name}.A_log", sizes.num_heads, "state_heads"),
            step_bias=net.vector(f"{name}.dt_bias", sizes.num_heads, "state_heads"),
            rule="gated_delta",
            num_groups=sizes.num_groups,
            group_heads=sizes.group_heads,
            key_size=sizes.key_size,
        )
        scale = reshaped(net.stored(f"{name}.norm.weight", (sizes.value_size,)), sizes.value_width)
        y = net.apply(
            Gate,
            f"{name}.norm",
            y,
            gate=self.project_gate(net, name, x),
            activation="silu",
            norm_scale=declare_split(net.constant(scale), by_outputs(*STATE_VALUES)),
            norm_size=sizes.value_size,
            epsilon=RmsNorm(self.config).epsilon,
        )
        width = net.dims.hidden_size
        return net.linear(f"{name}.out_proj", y, width, by_inputs(*STATE_VALUES), bias=False)

    def project_qkv(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        return self._part_of_qkvz(net, name, x, "qkv")

    def project_gate(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        return self._part_of_qkvz(net, name, x, "z")

    def project_rates(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        """Stored as each group's b, then its a."""
        count = 2 * self.sizes.num_heads
        rows = np.arange(count).reshape(self.sizes.num_groups, 2, -1)[:, ::-1].swapaxes(1, 2)
        layers = {f"{name}.in_proj_ba": count}
        return net.linear_part(f"{name}.rates", x, layers, rows.ravel(), WHOLE)

    def _part_of_qkvz(self, net: Network, name: str, x: ir.Value, parts: str) -> ir.Value:
        """Stored as each group's q, k, v and z."""
        keys, values = self.sizes.key_size, self.sizes.group_heads * self.sizes.value_size
        stored = np.arange(2 * (self.sizes.key_width + self.sizes.value_width))
        pieces = np.split(
            stored.reshape(self.sizes.num_groups, -1), np.cumsum([keys, keys, values]), 1
        )
        rows = np.concatenate([pieces["qkvz".index(part)].ravel() for part in parts])
        split = by_outputs(*(STATE_VALUES if parts == "z" else STATE_QKV))
        layers = {f"{name}.in_proj_qkvz": len(stored)}
        return net.linear_part(f"{name}.in_proj_{parts}", x, layers, rows, split)


@dataclass(frozen=True)
class _GatedAttention(SelfAttention):
    """q_proj has each head's query, and then the gate of its output."""

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        assert self.head_norm and self.rope
        width, kv_width, _ = net.dims.qkv_widths
        rows = np.arange(2 * width).reshape(net.dims.num_heads, 2, -1)

        def half(index: int, part: str) -> ir.Value:
            layers, own = {f"{name}.q_proj": 2 * width}, rows[:, index].ravel()
            split = by_outputs("heads")
            return net.linear_part(f"{name}.{part}", x, layers, own, split, bias=self.qkv_bias)

        q, split = half(0, "queries"), by_outputs("kv_heads")
        k, v = (
            net.linear(f"{name}.{n}_proj", x, kv_width, split, bias=self.qkv_bias) for n in "kv"
        )
        q = net.rotate(self.head_norm(net, f"{name}.q_norm", q, of_heads=True), self.rope)
        k = net.rotate(self.head_norm(net, f"{name}.k_norm", k, of_heads=True), self.rope)
        y = net.attention(name, q, k, v)
        y = net.apply(Gate, f"{name}.gated", y, gate=half(1, "gate"), activation="sigmoid")
        width = net.dims.hidden_size
        return net.linear(f"{name}.o_proj", y, width, by_inputs("heads"), bias=self.output_bias)


class _Mixture(Mixture):
    """The shared expert's gate comes before its last matrix, whose output the experts then add."""

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        routed = Mixture(self.config, self.num_experts, self.top_k, self.width, self.normalize)
        y, shared = routed(net, name, x), f"{name}.shared_expert"
        gate, up = GatedMlp(self.config, is_shared=True).project(net, shared, x)
        hidden = net.apply(
            Gate,
            f"{shared}.gated",
            net.multiply(net.activate("silu", gate), up),
            gate=net.linear(f"{shared}_gate", x, 1, WHOLE, bias=False),
            activation="sigmoid",
            is_scalar=1,
        )
        width, split = net.dims.hidden_size, by_inputs("shared_mlp")
        return net.add(y, net.linear(f"{shared}.down_proj", hidden, width, split, bias=False))


def mixture(config: Config, *, normalize: bool) -> Mixture:
    count = config.size("num_experts", most=MAX_EXPERTS)
    top_k, width = (
        config.size("num_experts_per_tok", most=count),
        config.size("moe_intermediate_size"),
    )
    shared = config.size("shared_expert_intermediate_size")
    return _Mixture(config, count, top_k, width, normalize, shared_width=shared)


def hybrid_decoder(
    config: Config, delta_net: type[GatedDeltaNet], mlp_of: Callable[[int], Block]
) -> HybridDecoder:
    config.refuse_unless(attn_output_gate=True, use_sliding_window=False)
    for field in ("hidden_act", "output_gate_type"):
        config.choice(field, _SILU, "silu")
    kinds = kinds_of_layers(config, "layer_types", (FULL, _LINEAR))
    field = "full_attention_interval" if kinds is None else "layer_types"
    if kinds is None:
        depth, interval = config.size("num_hidden_layers", most=MAX_LAYERS), config.size(field, 4)
        kinds = [_LINEAR if (layer + 1) % interval else FULL for layer in range(depth)]
    require_attention(config, field, kinds)
    groups, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    sizes = RecurrentSizes(
        groups,
        quotient("linear_num_value_heads", heads, "linear_num_key_heads", groups),
        state_size(config, "linear_key_head_dim"),
        state_size(config, "linear_value_head_dim"),
    )
    # Without images, a token has one position on all of mRoPE's axes.
    rope = dataclasses.replace(
        shared_rope(config, may_be_partial=True),
        other_fields=("mrope_section", "mrope_interleaved"),
    )
    norm, bias = RmsNorm(config, offset=1), config.flag("attention_bias", False)
    attention = _GatedAttention(rope, None, bias, bias, head_norm=norm)
    layers = [Layer(norm, attention, mlp_of(index)) for index in range(len(kinds))]
    mixer = delta_net(config, sizes)
    blocks: list[Block] = [
        layer if kind == FULL else RecurrentLayer(norm, "linear_attn", mixer, layer.mlp)
        for layer, kind in zip(layers, kinds, strict=True)
    ]
    return HybridDecoder(config, layers, blocks=blocks, sizes=sizes if _LINEAR in kinds else None)


def describe(config: Config) -> HybridDecoder:
    config = config.with_defaults(**DEFAULTS, num_experts=512, num_experts_per_tok=10)
    step, dense = config.size("decoder_sparse_step", 1), config.indices("mlp_only_layers")

    def mlp_of(layer: int) -> Block:
        if not config.size("num_experts", least=0) or (layer + 1) % step or layer in dense:
            return GatedMlp(config)
        return mixture(config, normalize=config.flag("norm_topk_prob", True))

    return hybrid_decoder(config, GatedDeltaNet, mlp_of)


FAMILY = decoder_family("Qwen3NextForCausalLM", "qwen3_next", describe, WITH_MTP)
