"""LFM2: a gated short convolution in most layers, and Qwen3's attention in the rest."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.splits import STATE_VALUES, by_inputs, by_outputs
from trtstack_builder.limits import CONVOLUTION_TAPS
from trtstack_builder.models.blocks import Block, GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import NAMING, decoder_family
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

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": True,
}
_STORED_AS = {
    "model.norm": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "self_attn.out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
_NAMING = dataclasses.replace(
    NAMING,
    renames=(
        (r"^embedding_norm\.", "norm."),
        *((rf"\b{theirs}\.", f"{ours}.") for ours, theirs in _STORED_AS.items()),
    ),
    respellings=tuple((rf"\b{ours}$", theirs) for ours, theirs in _STORED_AS.items()),
)
_CONVOLUTION = "conv"


@dataclass(frozen=True)
class _ShortConvolution:
    """C * convolution(B * x), of in_proj's B, C and x."""

    taps: int
    bias: bool

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        width, bias = net.dims.hidden_size, self.bias
        columns, split = np.arange(width), by_outputs(*STATE_VALUES)

        def part(which: str) -> ir.Value:
            layers, rows = {f"{name}.in_proj": 3 * width}, columns + "bcx".index(which) * width
            return net.linear_part(f"{name}.in_proj.{which}", x, layers, rows, split, bias=bias)

        y = convolve(
            net,
            f"{name}.conv",
            net.multiply(part("b"), part("x")),
            columns,
            STATE_VALUES,
            taps=self.taps,
            bias=bias,
            activation="identity",
        )
        y = net.apply(Gate, f"{name}.gated", y, gate=part("c"), activation="identity")
        return net.linear(f"{name}.out_proj", y, width, by_inputs(*STATE_VALUES), bias=bias)


def _mlp_width(config: Config) -> int:
    width = config.optional_size("block_ff_dim") or config.size("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = int(config.positive("block_ffn_dim_multiplier", 1.0) * (2 * width // 3))
    return width + -width % config.size("block_multiple_of", 256)


def describe(config: Config) -> HybridDecoder:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse_unless(block_use_swiglu=True, use_pos_enc=True, hidden_act="silu")
    config = config.with_fields(
        intermediate_size=_mlp_width(config),
        rms_norm_eps=config.positive("norm_eps", 1e-5),
        tie_word_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )
    kinds = kinds_of_layers(config, "layer_types", (FULL, _CONVOLUTION))
    field = "full_attn_idxs" if kinds is None else "layer_types"
    if kinds is None:
        every = range(config.size("num_hidden_layers", most=MAX_LAYERS))
        attending = every if config.get(field) is None else config.indices(field)
        kinds = [FULL if layer in attending else _CONVOLUTION for layer in every]
    require_attention(config, field, kinds)
    norm, mlp = RmsNorm(config), GatedMlp(config)
    layer = Layer(norm, SelfAttention(shared_rope(config), head_norm=norm), mlp)
    taps = config.size("conv_L_cache", 3, most=CONVOLUTION_TAPS)
    mixer = _ShortConvolution(taps, config.flag("conv_bias", False))
    blocks: list[Block] = [
        layer if kind == FULL else RecurrentLayer(norm, "conv", mixer, mlp) for kind in kinds
    ]
    sizes = RecurrentSizes(state_size(config, "hidden_size")) if _CONVOLUTION in kinds else None
    return HybridDecoder(config, [layer], blocks=blocks, sizes=sizes)


FAMILY = decoder_family("Lfm2ForCausalLM", "lfm2", describe, _NAMING)
