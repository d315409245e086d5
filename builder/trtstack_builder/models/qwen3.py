"""Qwen3: Qwen2 with a norm on each head of Q and K, in place of the biases."""

import dataclasses

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models import qwen2
from trtstack_builder.models.decoder import Decoder, decoder_family


def describe(config: Config) -> Decoder:
    base = qwen2.describe(config.with_defaults(head_dim=128))
    bias = config.flag("attention_bias", False)
    return dataclasses.replace(base, qk_norm=True, qkv_bias=bias, output_bias=bias)


FAMILY = decoder_family("Qwen3ForCausalLM", "qwen3", describe)
