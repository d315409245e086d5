"""Qwen2 and Qwen2.5: biases on Q, K and V, and an optional window in the upper layers."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import Windows, windows_by_layer

DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}


def window_in_use(config: Config) -> int | None:
    is_used = config.flag("use_sliding_window", False)
    return config.optional_size("sliding_window") if is_used else None


def upper_windows(config: Config) -> Windows:
    first = config.size("max_window_layers", 28, least=0)
    return windows_by_layer(config, window_in_use(config), lambda layer: layer >= first)


def describe(config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    config.refuse_unless(dual_chunk_attention_config=None)
    norm, rope, mlp = RmsNorm(config), shared_rope(config), GatedMlp(config)
    attentions = [SelfAttention(rope, window, qkv_bias=True) for window in upper_windows(config)]
    return Decoder(config, [Layer(norm, attention, mlp) for attention in attentions])


FAMILY = decoder_family("Qwen2ForCausalLM", "qwen2", describe)
