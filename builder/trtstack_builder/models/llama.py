"""Llama: RMS norm, rotary grouped-query attention and a gated MLP."""

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.models.family import MAX_LAYERS, Family, quotient
from trtstack_builder.models.network import ACTIVATIONS, Dimensions, Network
from trtstack_builder.models.rope import inverse_frequencies


def read_dimensions(config: Config) -> Dimensions:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    quotient("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    return Dimensions(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=config.size("intermediate_size"),
        num_layers=config.size("num_hidden_layers", most=MAX_LAYERS),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=(
            quotient("hidden_size", hidden, "num_attention_heads", heads)
            if config.get("head_dim") is None
            else config.size("head_dim")
        ),
        max_positions=config.size("max_position_embeddings", 2048),
    )


def define(net: Network, config: Config) -> ir.Value:
    dims = net.dims
    if config.flag("use_sliding_window", True):
        config.refuse_unless(sliding_window=None)
    config.refuse_unless(layer_types=["full_attention"] * dims.num_layers)
    epsilon = config.positive("rms_norm_eps", 1e-6)
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    frequencies = net.constant("inverse_frequencies", inverse_frequencies(config, dims))

    def attention(name: str, layer: int, x: ir.Value) -> ir.Value:
        q_width, kv_width = dims.num_heads * dims.head_size, dims.num_kv_heads * dims.head_size
        q = net.linear(f"{name}.q_proj", x, q_width, bias=attention_bias)
        k = net.linear(f"{name}.k_proj", x, kv_width, bias=attention_bias)
        v = net.linear(f"{name}.v_proj", x, kv_width, bias=attention_bias)
        y = net.attention(name, layer, net.rotate(q, frequencies), net.rotate(k, frequencies), v)
        return net.linear(f"{name}.o_proj", y, dims.hidden_size, bias=attention_bias)

    def mlp(name: str, x: ir.Value) -> ir.Value:
        gate = net.linear(f"{name}.gate_proj", x, dims.intermediate_size, bias=mlp_bias)
        up = net.linear(f"{name}.up_proj", x, dims.intermediate_size, bias=mlp_bias)
        y = net.multiply(net.activate(activation, gate), up)
        return net.linear(f"{name}.down_proj", y, dims.hidden_size, bias=mlp_bias)

    x = net.embed_tokens("model.embed_tokens", tied=config.flag("tie_word_embeddings", False))
    for layer in range(dims.num_layers):
        name = f"model.layers.{layer}"
        y = net.rms_norm(f"{name}.input_layernorm", x, epsilon)
        x = net.add(x, attention(f"{name}.self_attn", layer, y))
        y = net.rms_norm(f"{name}.post_attention_layernorm", x, epsilon)
        x = net.add(x, mlp(f"{name}.mlp", y))
    return net.logits(net.rms_norm("model.norm", x, epsilon))


FAMILY = Family(
    architecture="LlamaForCausalLM",
    model_type="llama",
    naming=Naming(optional_prefix="model.", buffers=r"rotary_emb\.inv_freq$"),
    read_dimensions=read_dimensions,
    define=define,
)
