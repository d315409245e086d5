"""Qwen3.5's text model, dense or with experts: Qwen3-Next with its projections stored apart."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.splits import STATE_QKV, STATE_VALUES, WHOLE, by_outputs
from trtstack_builder.models import qwen3_next
from trtstack_builder.models.blocks import GatedMlp
from trtstack_builder.models.decoder import decoder_family
from trtstack_builder.models.hybrid import HybridDecoder
from trtstack_builder.models.network import Network
from trtstack_builder.models.text_part import beside_towers, text_part_family
from trtstack_builder.models.towers.qwen import read_qwen3_5

_NAMING = beside_towers(qwen3_next.WITH_MTP, "visual")


class _DeltaNet(qwen3_next.GatedDeltaNet):
    def project_qkv(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        width = 2 * self.sizes.key_width + self.sizes.value_width
        return net.linear(f"{name}.in_proj_qkv", x, width, by_outputs(*STATE_QKV), bias=False)

    def project_gate(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        width = self.sizes.value_width
        return net.linear(f"{name}.in_proj_z", x, width, by_outputs(*STATE_VALUES), bias=False)

    def project_rates(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        heads = self.sizes.num_heads
        layers = {f"{name}.in_proj_{part}": heads for part in "ab"}
        rows = np.arange(2 * heads).reshape(2, heads).T.ravel()
        return net.linear_part(f"{name}.rates", x, layers, rows, WHOLE)


def describe(config: Config) -> HybridDecoder:
    config = config.with_defaults(**qwen3_next.DEFAULTS | {"num_key_value_heads": 4})
    return qwen3_next.hybrid_decoder(config, _DeltaNet, lambda layer: GatedMlp(config))


def describe_moe(config: Config) -> HybridDecoder:
    config = config.with_defaults(**qwen3_next.DEFAULTS, num_experts=256, num_experts_per_tok=8)
    config.refuse_unless(norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=1)
    mixture = qwen3_next.mixture(config, normalize=True)
    return qwen3_next.hybrid_decoder(config, _DeltaNet, lambda layer: mixture)


def _of_text(describe_text: Callable[[Config], HybridDecoder]) -> Callable[[Config], HybridDecoder]:
    def describe_whole(config: Config) -> HybridDecoder:
        text = config.section("text_config")
        tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False))
        return describe_text(text.with_fields(tie_word_embeddings=tied))

    return describe_whole


FAMILY = decoder_family("Qwen3_5ForCausalLM", "qwen3_5_text", describe, _NAMING)
MOE = decoder_family("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", describe_moe, _NAMING)
FAMILY_WITH_VISION = text_part_family(
    "Qwen3_5ForConditionalGeneration", "qwen3_5", _of_text(describe), _NAMING, read_qwen3_5
)
MOE_WITH_VISION = text_part_family(
    "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe",
    _of_text(describe_moe),
    _NAMING,
    read_qwen3_5,
)
