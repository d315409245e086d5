"""Qwen3-VL: Qwen3 or its MoE behind a vision tower, with RoPE over three axes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.stacked import Stacking
from trtstack_builder.models import qwen3, qwen3_moe
from trtstack_builder.models.decoder import NAMING, Decoder
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.text_part import beside_towers, text_part_family
from trtstack_builder.models.towers.qwen import read_qwen3_vl

_NAMING = beside_towers(NAMING, "visual")
_MOE_DEFAULTS = {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
_MOE_DEFAULTS |= {"moe_intermediate_size": 1408, "norm_topk_prob": True}


def describe(config: Config, of_text: Callable[[Config], Decoder] = qwen3.describe) -> Decoder:
    text = config.section("text_config").with_defaults(max_position_embeddings=128000)
    if not text.section("rope_parameters").get("rope_theta"):
        text = text.with_defaults(rope_theta=5e5)
    tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False))
    decoder = of_text(text.with_fields(tie_word_embeddings=tied, use_sliding_window=False))
    rope = replace(shared_rope(decoder.config), other_fields=("mrope_section", "mrope_interleaved"))
    layers = [
        replace(each, attention=replace(each.attention, rope=rope)) for each in decoder.layers
    ]
    return replace(decoder, layers=layers)


def _of_moe_text(text: Config) -> Decoder:
    text.refuse_unless(norm_topk_prob=True)
    return qwen3_moe.describe(text.with_defaults(**_MOE_DEFAULTS))


FAMILY = text_part_family(
    "Qwen3VLForConditionalGeneration", "qwen3_vl", describe, _NAMING, read_qwen3_vl
)
MOE = text_part_family(
    "Qwen3VLMoeForConditionalGeneration",
    "qwen3_vl_moe",
    partial(describe, of_text=_of_moe_text),
    replace(_NAMING, stacking=Stacking(may_be_transposed=True)),
    read_qwen3_vl,
)
