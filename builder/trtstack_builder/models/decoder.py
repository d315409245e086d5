"""What most families share: an embedding, their layers, a norm like the layers', and a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.models.blocks import Layer
from trtstack_builder.models.experts import Mixture
from trtstack_builder.models.family import Family, quotient
from trtstack_builder.models.network import Dimensions, Network
from trtstack_builder.models.rope import max_short_length

NAMING = Naming(optional_prefix="model.", buffers=r"rotary_emb\.inv_freq$")


@dataclass(frozen=True)
class Decoder:
    config: Config  # with the family's defaults filled in; the sizes are read from it
    layers: Sequence[Layer]
    embedding_scale: float | None = None
    logit_scale: float | None = None
    logit_cap: float | None = None
    overflows_float16: bool = False
    notice: str | None = None  # for whoever builds it with no vision tower

    def logits(self, net: Network) -> ir.Value:
        if self.notice and not net.dims.images:
            net.notify(self.notice)
        tied = self.config.flag("tie_word_embeddings", False)
        x = net.embed_tokens("model.embed_tokens", tied=tied)
        if self.embedding_scale is not None:
            x = net.scale(x, self.embedding_scale)
        x, parts = self.through_layers(net, net.take_images(x)), net.parts_for_heads
        parts.layer_inputs.append(x)
        x = parts.final_state = self.layers[-1].norm(net, "model.norm", x)
        logits = net.logits(x if self.logit_scale is None else net.scale(x, self.logit_scale))
        return logits if self.logit_cap is None else net.soft_cap(logits, self.logit_cap)

    def through_layers(self, net: Network, x: ir.Value) -> ir.Value:
        for index, layer in enumerate(self.layers):
            net.parts_for_heads.layer_inputs.append(x)
            x = net.take_images(layer(net, f"model.layers.{index}", x), after_layers=index + 1)
        return x

    def dimensions(self, max_seq_len: int | None) -> Dimensions:
        config, layers = self.config, self.layers
        config.refuse_unless(is_causal=True, attention_chunk_size=None, per_layer_config={})
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        quotient("num_attention_heads", heads, "num_key_value_heads", kv_heads)
        head_size = config.optional_size("head_dim")
        head_size = head_size or quotient("hidden_size", hidden, "num_attention_heads", heads)
        ropes = [layer.attention.rope for layer in layers if layer.attention.rope]
        limits = [rope.max_positions(max_seq_len) for rope in ropes]
        max_positions = min(limits or [config.size("max_position_embeddings")])
        mixtures = [layer.mlp for layer in layers if isinstance(layer.mlp, Mixture)]
        chunks = [layer.attention.window for layer in layers if layer.attention.is_chunked]
        has_mlp = len(mixtures) < len(layers)
        return Dimensions(
            vocab_size=config.size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=config.size("intermediate_size") if has_mlp else mixtures[0].width,
            num_layers=len(layers),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=head_size,
            max_positions=max_positions,
            num_experts=mixtures[0].num_experts if mixtures else 0,
            expert_size=mixtures[0].width if mixtures else 0,
            shared_expert_size=mixtures[0].shared_width if mixtures else 0,
            top_k=mixtures[0].top_k if mixtures else 0,
            rotated_size=ropes[0].rotated_size(head_size) if ropes else 0,
            max_short_length=max_short_length(ropes, max_positions),
            caps_scores=any(layer.attention.cap for layer in layers),
            has_sinks=any(layer.attention.has_sinks for layer in layers),
            chunk_size=min((size for size in chunks if size and size < max_positions), default=0),
            overflows_float16=self.overflows_float16,
        )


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
        lambda config, max_seq_len: describe(config).dimensions(max_seq_len),
        lambda net, config: describe(config).logits(net),
        describe=describe,
    )
