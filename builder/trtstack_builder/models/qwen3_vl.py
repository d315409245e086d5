"""Qwen3-VL: Qwen3 behind a vision tower, with RoPE over three axes."""

from dataclasses import replace

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models import qwen3
from trtstack_builder.models.decoder import NAMING, Decoder
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.text_part import beside_towers, text_part_family
from trtstack_builder.models.towers.qwen import read_qwen3_vl

_NAMING = beside_towers(NAMING, "visual")


def describe(config: Config) -> Decoder:
    text = config.section("text_config").with_defaults(max_position_embeddings=128000)
    if not text.section("rope_parameters").get("rope_theta"):
        text = text.with_defaults(rope_theta=5e5)
    tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False))
    decoder = qwen3.describe(text.with_fields(tie_word_embeddings=tied, use_sliding_window=False))
    rope = replace(shared_rope(decoder.config), other_fields=("mrope_section", "mrope_interleaved"))
    layers = [
        replace(each, attention=replace(each.attention, rope=rope)) for each in decoder.layers
    ]
    return replace(decoder, layers=layers)


FAMILY = text_part_family(
    "Qwen3VLForConditionalGeneration", "qwen3_vl", describe, _NAMING, read_qwen3_vl
)
