"""GPT-2: layer norm, learned positions, and matrices stored as [inputs, outputs]."""

from functools import partial

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.graph.splits import QKV, by_inputs, by_outputs
from trtstack_builder.models.family import Family, quotient
from trtstack_builder.models.network import ACTIVATIONS, Dimensions, Network
from trtstack_builder.models.windows import MAX_LAYERS

# transformers takes the usual names too, and they win.
_USUAL_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def read_dimensions(config: Config, max_seq_len: int | None) -> Dimensions:
    config = config.with_fields(
        **{own: config.size(usual) for own, usual in _USUAL_NAMES.items() if config.get(usual)}
    )
    hidden, heads = config.size("n_embd"), config.size("n_head")
    return Dimensions(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=config.size("n_inner", 4 * hidden),
        num_layers=config.size("n_layer", most=MAX_LAYERS),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=quotient("n_embd", hidden, "n_head", heads),
        max_positions=config.size("n_positions", 1024),
    )


def define(net: Network, config: Config) -> ir.Value:
    dims = net.dims
    config.refuse_unless(
        scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    )
    epsilon = config.positive("layer_norm_epsilon", 1e-5)
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    linear = partial(net.linear, bias=True, transposed=True)

    def attention(name: str, x: ir.Value) -> ir.Value:
        q, k, v = net.split_qkv(linear(f"{name}.c_attn", x, 3 * dims.hidden_size, by_outputs(*QKV)))
        y = net.attention(name, q, k, v)
        return linear(f"{name}.c_proj", y, dims.hidden_size, by_inputs("heads"))

    def mlp(name: str, x: ir.Value) -> ir.Value:
        y = linear(f"{name}.c_fc", x, dims.intermediate_size, by_outputs("mlp"))
        y = net.activate(activation, y)
        return linear(f"{name}.c_proj", y, dims.hidden_size, by_inputs("mlp"))

    x = net.embed_tokens("transformer.wte", tied=config.flag("tie_word_embeddings", True))
    x = net.add(x, net.embed_positions("transformer.wpe"))
    for layer in range(dims.num_layers):
        name = f"transformer.h.{layer}"
        x = net.add(x, attention(f"{name}.attn", net.layer_norm(f"{name}.ln_1", x, epsilon)))
        x = net.add(x, mlp(f"{name}.mlp", net.layer_norm(f"{name}.ln_2", x, epsilon)))
    return net.logits(net.layer_norm("transformer.ln_f", x, epsilon))


FAMILY = Family(
    architecture="GPT2LMHeadModel",
    model_type="gpt2",
    naming=Naming(optional_prefix="transformer.", buffers=r"\.attn\.(masked_)?bias$"),
    read_dimensions=read_dimensions,
    define=define,
)
