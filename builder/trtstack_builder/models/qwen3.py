"""Qwen3: Qwen2 with a norm on each head of Q and K, in place of the biases."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models import qwen2
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import Windows


def attentions(config: Config, windows: Windows) -> list[SelfAttention]:
    config.refuse_unless(dual_chunk_attention_config=None)
    rope, norm, bias = shared_rope(config), RmsNorm(config), config.flag("attention_bias", False)
    return [SelfAttention(rope, window, bias, bias, head_norm=norm) for window in windows]


def describe(config: Config) -> Decoder:
    config = config.with_defaults(**qwen2.DEFAULTS, head_dim=128)
    norm, mlp, windows = RmsNorm(config), GatedMlp(config), qwen2.upper_windows(config)
    return Decoder(config, [Layer(norm, each, mlp) for each in attentions(config, windows)])


FAMILY = decoder_family("Qwen3ForCausalLM", "qwen3", describe)
