"""Gemma 2: four norms a layer, soft caps, and a window in every other layer."""

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.network import ACTIVATIONS, Network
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


class _Layer(Layer):
    """Attention and the MLP have a norm after them as well as before."""

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        y = self.attention(net, f"{name}.self_attn", self.norm(net, f"{name}.input_layernorm", x))
        x = net.add(x, self.norm(net, f"{name}.post_attention_layernorm", y))
        y = self.mlp(net, f"{name}.mlp", self.norm(net, f"{name}.pre_feedforward_layernorm", x))
        return net.add(x, self.norm(net, f"{name}.post_feedforward_layernorm", y))


def gemma_decoder(
    config: Config, period: int, rope: Rope, window_rope: Rope, head_norm: RmsNorm | None
) -> Decoder:
    """Of each `period` layers, the last has full attention."""
    config.refuse_unless(use_bidirectional_attention=False)
    window, bias = config.optional_size("sliding_window"), config.flag("attention_bias", False)
    scale = config.positive("query_pre_attn_scalar") ** -0.5
    cap = config.optional_positive("attn_logit_softcapping")
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    norm, mlp = RmsNorm(config, offset=1.0), GatedMlp(config.with_fields(hidden_act=activation))
    attentions = [
        SelfAttention(window_rope if own else rope, own, bias, bias, head_norm, scale, cap)
        for own in windows_by_layer(config, window, lambda layer: (layer + 1) % period != 0)
    ]
    return Decoder(
        config,
        [_Layer(norm, attention, mlp) for attention in attentions],
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.optional_positive("final_logit_softcapping"),
        overflows_float16=True,
    )


def describe(config: Config) -> Decoder:
    config = config.with_defaults(
        **DEFAULTS,
        vocab_size=256000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    rope = shared_rope(config)
    return gemma_decoder(config, period=2, rope=rope, window_rope=rope, head_norm=None)


FAMILY = decoder_family("Gemma2ForCausalLM", "gemma2", describe)
