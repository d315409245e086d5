"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

import dataclasses

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import same_window

_BETA, _PERIOD = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1}


def describe(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5
    )
    if config.get("rope_parameters") is None and config.get("rope_scaling") is None:
        config = config.with_fields(rope_parameters=_YARN | {_BETA: 0.1, _PERIOD: 16384})
    rope = shared_rope(config)
    section, period = rope.section, rope.section.size(_PERIOD)
    config.refuse_unless(original_max_position_embeddings=period)
    growth = None if section.get(_BETA) == 0 else (section.positive(_BETA), period)
    rope = dataclasses.replace(rope, other_fields=(_BETA, "max_position_embeddings"))
    norm, mlp = RmsNorm(config), GatedMlp(config)
    layers = [
        Layer(norm, SelfAttention(rope, window, position_scale=growth), mlp)
        for window in same_window(config, config.optional_size("sliding_window"))
    ]
    return Decoder(config, layers)


FAMILY = decoder_family("Ministral3ForCausalLM", "ministral3", describe)
