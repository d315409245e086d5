"""Qwen2 and Qwen2.5: biases on Q, K and V, and an optional window in the upper layers."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import windows_by_layer

DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}


def window_in_use(config: Config) -> int | None:
    is_used = config.flag("use_sliding_window", False)
    return config.optional_size("sliding_window") if is_used else None


def describe(config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    config.refuse_unless(dual_chunk_attention_config=None)
    first_windowed = config.size("max_window_layers", 28, least=0)
    windows = windows_by_layer(config, window_in_use(config), lambda layer: layer >= first_windowed)
    return Decoder(config, windows, shared_rope(config), qkv_bias=True)


FAMILY = decoder_family("Qwen2ForCausalLM", "qwen2", describe)
