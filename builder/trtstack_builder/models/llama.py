"""Llama 2 and 3.x: RMS norms, rotary grouped-query attention and a gated MLP."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import same_window


def describe(config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048)
    if config.flag("use_sliding_window", True):
        config.refuse_unless(sliding_window=None)
    bias = config.flag("attention_bias", False)
    attention = SelfAttention(shared_rope(config), qkv_bias=bias, output_bias=bias)
    layer = Layer(RmsNorm(config), attention, GatedMlp(config, config.flag("mlp_bias", False)))
    return Decoder(config, [layer for _ in same_window(config, None)])


FAMILY = decoder_family("LlamaForCausalLM", "llama", describe)
