"""Granite: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.blocks import Block, GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import same_window


def granite_decoder(config: Config, mlp: Block) -> Decoder:
    """The residual is kept divided by its branches' multiplier, so no branch needs scaling.

    Only norms read it, and they give the same result once their epsilon is scaled alike.
    """
    config = config.with_defaults(max_position_embeddings=2048)
    config.refuse_unless(sliding_window=None)
    branch = config.positive("residual_multiplier", 1)
    epsilon = config.positive("rms_norm_eps", 1e-6) / branch / branch
    bias, scale = config.flag("attention_bias", False), config.positive("attention_multiplier", 1)
    attention = SelfAttention(shared_rope(config), qkv_bias=bias, output_bias=bias, scale=scale)
    layer = Layer(RmsNorm(config.with_fields(rms_norm_eps=epsilon)), attention, mlp)
    return Decoder(
        config,
        [layer for _ in same_window(config, None)],
        embedding_scale=config.positive("embedding_multiplier", 1) / branch,
        logit_scale=1 / config.positive("logits_scaling", 1),
    )


def describe(config: Config) -> Decoder:
    return granite_decoder(config, GatedMlp(config, bias=config.flag("mlp_bias", False)))


FAMILY = decoder_family("GraniteForCausalLM", "granite", describe)
