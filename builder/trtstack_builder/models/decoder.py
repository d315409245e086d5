"""The decoder that most families vary: RMS norm, rotary grouped-query attention, a gated MLP."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.models.family import Family, quotient
from trtstack_builder.models.network import ACTIVATIONS, Dimensions, Network
from trtstack_builder.models.rope import Rope, max_short_length
from trtstack_builder.models.windows import Windows
from trtstack_builder.splits import QKV, WHOLE, by_inputs, by_outputs

NAMING = Naming(optional_prefix="model.", buffers=r"rotary_emb\.inv_freq$")
MAX_EXPERTS = 1024

_Rotation = tuple[ir.Value, float, ir.Value | None]  # Network.rotate's settings


@dataclass(frozen=True)
class Mixture:
    """Routed experts, in place of some layers' MLPs."""

    layers: Collection[int]
    num_experts: int
    top_k: int
    width: int  # of each expert
    normalize: bool  # whether the chosen experts' weights are rescaled to sum to 1


@dataclass(frozen=True)
class Decoder:
    """What a family makes of one config. Left at their defaults, the switches give Llama."""

    config: Config  # with the family's defaults filled in; the sizes are read from it
    windows: Windows
    rope: Rope
    window_rope: Rope | None = None  # where the windowed layers have their own
    stacked: bool = False  # one qkv_proj holds Q, K and V, and one gate_up_proj the gate and up
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    score_scale: float | None = None  # in place of 1 / sqrt(head size)
    score_cap: float | None = None
    logit_cap: float | None = None
    embedding_scale: float | None = None
    norm_offset: float = 0.0  # added to every norm's stored scale
    post_norms: bool = False  # attention and the MLP have a norm after them as well as before
    overflows_float16: bool = False
    activation_field: str = "hidden_act"
    mixture: Mixture | None = None
    notice: str | None = None  # for whoever builds it


def decoder_family(
    architecture: str,
    model_type: str,
    describe: Callable[[Config], Decoder],
    naming: Naming = NAMING,
) -> Family:
    return Family(
        architecture,
        model_type,
        naming,
        lambda config, max_seq_len=None: _dimensions(describe(config), max_seq_len),
        lambda net, config: _Definition(net, describe(config)).logits(),
    )


def _dimensions(decoder: Decoder, max_seq_len: int | None) -> Dimensions:
    config, mixture, depth = decoder.config, decoder.mixture, len(decoder.windows)
    config.refuse_unless(is_causal=True, attention_chunk_size=None, per_layer_config={})
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    quotient("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_size = config.optional_size("head_dim")
    head_size = head_size or quotient("hidden_size", hidden, "num_attention_heads", heads)
    ropes = [rope for rope in (decoder.rope, decoder.window_rope) if rope]
    max_positions = min(rope.max_positions(max_seq_len) for rope in ropes)
    return Dimensions(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=(
            mixture.width
            if mixture and len(mixture.layers) == depth
            else config.size("intermediate_size")
        ),
        num_layers=depth,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        max_positions=max_positions,
        num_experts=mixture.num_experts if mixture else 0,
        expert_size=mixture.width if mixture else 0,
        top_k=mixture.top_k if mixture else 0,
        rotated_size=decoder.rope.rotated_size(head_size),
        max_short_length=max_short_length(ropes, max_positions),
        caps_scores=decoder.score_cap is not None,
        overflows_float16=decoder.overflows_float16,
    )


class _Definition:
    def __init__(self, net: Network, decoder: Decoder) -> None:
        self._net, self._decoder, self._dims = net, decoder, net.dims
        self._epsilon = decoder.config.positive("rms_norm_eps", 1e-6)
        self._activation = decoder.config.choice(decoder.activation_field, ACTIVATIONS, "silu")
        self._rotations: dict[str, _Rotation] = {}

    def logits(self) -> ir.Value:
        net, decoder = self._net, self._decoder
        if decoder.notice:
            net.notify(decoder.notice)
        tied = decoder.config.flag("tie_word_embeddings", False)
        x = net.embed_tokens("model.embed_tokens", tied=tied)
        if decoder.embedding_scale is not None:
            x = net.scale(x, decoder.embedding_scale)
        for layer in range(self._dims.num_layers):
            x = self._layer(f"model.layers.{layer}", layer, x)
        logits = net.logits(self._norm("model.norm", x))
        return logits if decoder.logit_cap is None else net.soft_cap(logits, decoder.logit_cap)

    def _layer(self, name: str, layer: int, x: ir.Value) -> ir.Value:
        add = self._net.add
        y = self._attention(f"{name}.self_attn", layer, self._norm(f"{name}.input_layernorm", x))
        if self._decoder.post_norms:
            x = add(x, self._norm(f"{name}.post_attention_layernorm", y))
            y = self._mlp(f"{name}.mlp", layer, self._norm(f"{name}.pre_feedforward_layernorm", x))
            return add(x, self._norm(f"{name}.post_feedforward_layernorm", y))
        x = add(x, y)
        y = self._norm(f"{name}.post_attention_layernorm", x)
        return add(x, self._mlp(f"{name}.mlp", layer, y))

    def _norm(self, name: str, x: ir.Value) -> ir.Value:
        return self._net.rms_norm(name, x, self._epsilon, self._decoder.norm_offset)

    def _attention(self, name: str, layer: int, x: ir.Value) -> ir.Value:
        net, decoder, dims = self._net, self._decoder, self._dims
        heads = {"q": dims.num_heads, "k": dims.num_kv_heads, "v": dims.num_kv_heads}
        if decoder.stacked:
            width = sum(heads.values()) * dims.head_size
            q, k, v = net.split_qkv(
                net.linear(f"{name}.qkv_proj", x, width, by_outputs(*QKV), bias=decoder.qkv_bias)
            )
        else:
            q, k, v = (
                net.linear(
                    f"{name}.{part}_proj",
                    x,
                    count * dims.head_size,
                    by_outputs(dimension),
                    bias=decoder.qkv_bias,
                )
                for (part, count), dimension in zip(heads.items(), QKV, strict=True)
            )
        if decoder.qk_norm:
            q = net.head_norm(f"{name}.q_norm", q, self._epsilon, decoder.norm_offset)
            k = net.head_norm(f"{name}.k_norm", k, self._epsilon, decoder.norm_offset)
        window = decoder.windows[layer]
        q, k = (net.rotate(each, *self._rotation(window)) for each in (q, k))
        y = net.attention(
            name, layer, q, k, v, window=window, scale=decoder.score_scale, cap=decoder.score_cap
        )
        return net.linear(
            f"{name}.o_proj", y, dims.hidden_size, by_inputs("heads"), bias=decoder.output_bias
        )

    def _rotation(self, window: int | None) -> _Rotation:
        name, rope = "inverse_frequencies", self._decoder.rope
        if window is not None and self._decoder.window_rope is not None:
            name, rope = "window_inverse_frequencies", self._decoder.window_rope
        if name not in self._rotations:
            net, found = self._net, rope.frequencies(self._dims)
            long = None if found.long is None else net.constant(f"long_{name}", found.long)
            self._rotations[name] = net.constant(name, found.usual), found.magnitude, long
            if found.notice:
                net.notify(found.notice)
        return self._rotations[name]

    def _mlp(self, name: str, layer: int, x: ir.Value) -> ir.Value:
        net, bias, mixture = self._net, self._decoder.mlp_bias, self._decoder.mixture
        if mixture and layer in mixture.layers:
            scores = net.linear(f"{name}.gate", x, mixture.num_experts, WHOLE, bias=False)
            return net.experts(
                f"{name}.experts", x, scores, self._activation, normalize=mixture.normalize
            )
        width = self._dims.intermediate_size
        if self._decoder.stacked:
            gate, up = net.halves(
                net.linear(
                    f"{name}.gate_up_proj", x, 2 * width, by_outputs("mlp", "mlp"), bias=False
                )
            )
        else:
            gate, up = (
                net.linear(f"{name}.{n}_proj", x, width, by_outputs("mlp"), bias=bias)
                for n in ("gate", "up")
            )
        y = net.multiply(net.activate(self._activation, gate), up)
        return net.linear(
            f"{name}.down_proj", y, self._dims.hidden_size, by_inputs("mlp"), bias=bias
        )
