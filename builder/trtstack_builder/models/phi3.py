"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: stacked matrices, LongRoPE and partial rotation."""

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.splits import QKV, by_outputs
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.network import Network
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import same_window


class _Attention(SelfAttention):
    def project(self, net: Network, name: str, x: ir.Value) -> Sequence[ir.Value]:
        width, split = sum(net.dims.qkv_widths), by_outputs(*QKV)
        return net.split_qkv(net.linear(f"{name}.qkv_proj", x, width, split, bias=False))


class _Mlp(GatedMlp):
    def project(self, net: Network, name: str, x: ir.Value) -> Sequence[ir.Value]:
        width, split = 2 * net.dims.intermediate_size, by_outputs("mlp", "mlp")
        return net.halves(net.linear(f"{name}.gate_up_proj", x, width, split, bias=False))


def describe(config: Config) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    config.refuse_unless(attention_bias=False, mlp_bias=False, lm_head_bias=False)
    rope = shared_rope(config, may_be_partial=True)
    # The first releases called LongRoPE by other names.
    if rope.section.get("rope_type", rope.section.get("type")) in ("su", "yarn"):
        rope = dataclasses.replace(rope, section=rope.section.with_fields(rope_type="longrope"))
    windows = same_window(config, config.optional_size("sliding_window"))
    norm, mlp = RmsNorm(config), _Mlp(config)
    return Decoder(config, [Layer(norm, _Attention(rope, window), mlp) for window in windows])


FAMILY = decoder_family("Phi3ForCausalLM", "phi3", describe)
