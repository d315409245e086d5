"""Gemma 2: four norms a layer, soft caps, and a window in every other layer."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.rope import Rope, shared_rope
from trtstack_builder.models.windows import windows_by_layer

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma_decoder(config: Config, rope: Rope, period: int) -> Decoder:
    """Of each `period` layers, the last has full attention."""
    config.refuse_unless(use_bidirectional_attention=False)
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    window, bias = config.optional_size("sliding_window"), config.flag("attention_bias", False)
    return Decoder(
        config.with_fields(hidden_activation=activation),
        windows=windows_by_layer(config, window, lambda layer: (layer + 1) % period != 0),
        rope=rope,
        qkv_bias=bias,
        output_bias=bias,
        score_scale=config.positive("query_pre_attn_scalar") ** -0.5,
        score_cap=config.optional_positive("attn_logit_softcapping"),
        logit_cap=config.optional_positive("final_logit_softcapping"),
        embedding_scale=config.size("hidden_size") ** 0.5,
        norm_offset=1.0,
        post_norms=True,
        overflows_float16=True,
        activation_field="hidden_activation",
    )


def describe(config: Config) -> Decoder:
    config = config.with_defaults(
        **DEFAULTS,
        vocab_size=256000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    return gemma_decoder(config, shared_rope(config), period=2)


FAMILY = decoder_family("Gemma2ForCausalLM", "gemma2", describe)
