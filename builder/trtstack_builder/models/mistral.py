"""Mistral: Llama with a sliding window, which later releases turn off with a null."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import windows_by_layer


def describe(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    windows = windows_by_layer(config, config.optional_size("sliding_window"), lambda layer: True)
    norm, rope, mlp = RmsNorm(config), shared_rope(config), GatedMlp(config)
    return Decoder(config, [Layer(norm, SelfAttention(rope, window), mlp) for window in windows])


FAMILY = decoder_family("MistralForCausalLM", "mistral", describe)
