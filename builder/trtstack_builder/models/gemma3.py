"""Gemma 3's text model: Gemma 2 with QK norm, more windowed layers, and a RoPE for those."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models import gemma2
from trtstack_builder.models.blocks import RmsNorm
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import ropes_by_layer_type
from trtstack_builder.models.text_part import text_part_family
from trtstack_builder.models.towers.siglip import read_gemma3


def describe(config: Config) -> Decoder:
    config = config.with_defaults(
        **gemma2.DEFAULTS,
        vocab_size=262208,
        max_position_embeddings=131072,
        rope_theta=1e6,
        rope_local_base_freq=1e4,
    )
    config.refuse_unless(attn_logit_softcapping=None)  # transformers reads it, but never caps
    period = config.size("sliding_window_pattern", 6)
    ropes = ropes_by_layer_type(config, "rope_local_base_freq")
    return gemma2.gemma_decoder(config, period, *ropes, RmsNorm(config, 1.0))


def describe_text_part(config: Config) -> Decoder:
    text = config.section("text_config")
    text.refuse_unless(model_type="gemma3_text", final_logit_softcapping=None)
    tied = config.flag("tie_word_embeddings", True)
    return describe(text.with_fields(tie_word_embeddings=tied))


FAMILY = decoder_family("Gemma3ForCausalLM", "gemma3_text", describe)
FAMILY_WITH_VISION = text_part_family(
    "Gemma3ForConditionalGeneration", "gemma3", describe_text_part, vision=read_gemma3
)
