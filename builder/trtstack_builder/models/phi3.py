"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: stacked matrices, LongRoPE and partial rotation."""

import dataclasses

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import same_window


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
    return Decoder(config, windows, rope, stacked=True)


FAMILY = decoder_family("Phi3ForCausalLM", "phi3", describe)
