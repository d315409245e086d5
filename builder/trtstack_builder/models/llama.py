"""Llama 2 and 3.x: the shared decoder as it stands."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import same_window


def describe(config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048)
    if config.flag("use_sliding_window", True):
        config.refuse_unless(sliding_window=None)
    attention_bias = config.flag("attention_bias", False)
    return Decoder(
        config,
        windows=same_window(config, None),
        rope=shared_rope(config),
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        mlp_bias=config.flag("mlp_bias", False),
    )


FAMILY = decoder_family("LlamaForCausalLM", "llama", describe)
