"""Cohere 2: attention and the MLP side by side, and RoPE only in the layers that have a window."""

import dataclasses

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.blocks import GatedMlp, Layer, SelfAttention
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.network import Network
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import windows_by_layer


class _Layer(Layer):
    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        y = self.norm(net, f"{name}.input_layernorm", x)
        both = net.add(self.attention(net, f"{name}.self_attn", y), self.mlp(net, f"{name}.mlp", y))
        return net.add(x, both)


def describe(config: Config) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=8192, sliding_window=4096, tie_word_embeddings=True
    )
    # The publisher's configs state these, and transformers reads none of them.
    config.refuse_unless(
        use_parallel_block=True,
        use_gated_activation=True,
        use_qk_norm=False,
        rotary_pct=1,
        position_embedding_type="rope_gptj",
        order_of_interleaved_layers="local_attn_first",
    )

    def norm(net: Network, name: str, x: ir.Value) -> ir.Value:
        return net.layer_norm(name, x, config.positive("layer_norm_eps", 1e-5), bias=False)

    rope = dataclasses.replace(shared_rope(config), interleaved=True)
    window, period = config.size("sliding_window"), config.size("sliding_window_pattern", 4)
    bias, mlp = config.flag("attention_bias", False), GatedMlp(config)
    layers = [
        _Layer(norm, SelfAttention(rope if own else None, own, bias, bias), mlp)
        for own in windows_by_layer(config, window, lambda layer: (layer + 1) % period != 0)
    ]
    return Decoder(config, layers, logit_scale=config.positive("logit_scale", 0.0625))


FAMILY = decoder_family("Cohere2ForCausalLM", "cohere2", describe)
