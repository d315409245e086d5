"""Gemma 4's text models. Global layers have larger heads, and the last layers may share KV."""

import dataclasses
from collections.abc import Callable, Sequence

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.limits import MAX_EXPERTS
from trtstack_builder.models.blocks import GatedMlp, RmsNorm
from trtstack_builder.models.decoder import NAMING, Decoder, decoder_family
from trtstack_builder.models.family import Family, quotient
from trtstack_builder.models.gemma4_blocks import (
    Attention,
    Experts,
    GemmaLayer,
    per_layer_embeddings,
)
from trtstack_builder.models.network import ACTIVATIONS, Dimensions, Network
from trtstack_builder.models.rope import ropes_by_layer_type
from trtstack_builder.models.text_part import beside_towers, text_part_family
from trtstack_builder.models.towers.gemma4 import read_gemma4
from trtstack_builder.models.towers.vision import ReadVision
from trtstack_builder.models.windows import FULL, MAX_LAYERS, SLIDING, windows_by_layer

_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "max_position_embeddings": 131072,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "tie_word_embeddings": True,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_TOWERS = "vision_tower|audio_tower|embed_vision|embed_audio|vision_embedder"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Decoder(Decoder):
    layers: Sequence[GemmaLayer]
    global_kv_shape: tuple[int, int]

    def through_layers(self, net: Network, x: ir.Value) -> ir.Value:
        own: Sequence[ir.Value | None] = [None] * len(self.layers)
        if self.config.get("hidden_size_per_layer_input"):
            own = per_layer_embeddings(net, self.config, x)
        for index, layer in enumerate(self.layers):
            net.parts_for_heads.layer_inputs.append(x)
            x = layer(net, f"model.layers.{index}", x, own[index])
        return x

    def dimensions(self, max_seq_len: int | None) -> Dimensions:
        dims, last = super().dimensions(max_seq_len), self.layers[-1]
        kv_heads = self.global_kv_shape[0]
        quotient("num_attention_heads", dims.num_heads, "num_global_key_value_heads", kv_heads)
        is_doubled = isinstance(last.mlp, GatedMlp) and last.mlp.is_shared
        return dataclasses.replace(
            dims,
            global_kv_shape=self.global_kv_shape,
            shared_expert_size=2 * dims.intermediate_size if is_doubled else 0,
            num_experts=last.experts.num_experts if last.experts else 0,
            expert_size=last.experts.width if last.experts else 0,
            top_k=last.experts.top_k if last.experts else 0,
            layer_embedding_size=self.config.size("hidden_size_per_layer_input", 0, least=0),
        )


def describe(config: Config) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse_unless(rope_scaling=None, use_bidirectional_attention="vision")
    if config.get("hidden_size_per_layer_input"):
        config.refuse_unless(vocab_size_per_layer_input=config.size("vocab_size"))
    config = config.with_fields(
        hidden_act=config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        rope_parameters=config.get("rope_parameters", _ROPES),
    )
    attentions, doubles = _attentions(config), config.flag("use_double_wide_mlp", False)
    experts = _experts(config) if config.flag("enable_moe_block", False) else None
    mlps = [GatedMlp(config, is_shared=doubles and each.kv_of is not None) for each in attentions]
    return _Decoder(
        config=config.with_fields(per_layer_config=None),
        layers=[
            GemmaLayer(RmsNorm(config), attention, mlp, config, experts)
            for attention, mlp in zip(attentions, mlps, strict=True)
        ],
        global_kv_shape=_global_kv_shape(config, [each.is_global for each in attentions]),
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.optional_positive("final_logit_softcapping"),
        overflows_float16=True,
    )


def describe_unified(config: Config) -> Decoder:
    """The 12B model, whose images and sound go through no towers of their own."""
    config.refuse_unless(hidden_size_per_layer_input=0, enable_moe_block=False)
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return describe(config.with_fields(hidden_size_per_layer_input=0))


def _attentions(config: Config) -> list[Attention]:
    windows = windows_by_layer(config, config.size("sliding_window"), lambda layer: layer % 6 != 5)
    windows[-1] = None  # as transformers makes it, whatever layer_types says
    full, sliding = ropes_by_layer_type(config, "rope_theta")
    bias, sharing = config.flag("attention_bias", False), _sharing_layers(config)
    last_writers = {window: index for index, window in enumerate(windows[: sharing.start])}
    if last_writers.keys() != set(windows):
        raise config.error("num_kv_shared_layers", "leaves a type of layer with no KV to share")
    return [
        Attention(
            sliding if window else full,
            window,
            bias,
            bias,
            RmsNorm(config),
            is_global=not window,
            keys_are_values=not window and config.flag("attention_k_eq_v", False),
            kv_of=last_writers[window] if index in sharing else None,
        )
        for index, window in enumerate(windows)
    ]


def _sharing_layers(config: Config) -> range:
    depth = config.size("num_hidden_layers", most=MAX_LAYERS)
    return range(depth - config.size("num_kv_shared_layers", 0, least=0, most=depth - 1), depth)


def _global_kv_shape(config: Config, is_global: Sequence[bool]) -> tuple[int, int]:
    """The publisher gives it in two fields. transformers saves it for each layer."""
    usual = config.size("num_key_value_heads"), config.size("head_dim")
    if "per_layer_config" not in config.fields:
        field = "num_global_key_value_heads"
        kv_heads = config.size(field, usual[0]) if config.get("attention_k_eq_v") else usual[0]
        return kv_heads, config.size("global_head_dim", 512)
    listed, shapes = config.section("per_layer_config"), {}
    for key in listed.fields:
        own = listed.section(key)
        if not key.isdecimal() or own.fields.keys() - {"num_key_value_heads", "head_dim"}:
            raise listed.error(key, "is not supported: only the heads of a layer may differ")
        shapes[int(key)] = own.size("num_key_value_heads", usual[0]), own.size("head_dim", usual[1])
    found = [shapes.get(index, usual) for index in range(len(is_global))]
    if found != [found[-1] if each else usual for each in is_global]:
        problem = "is not supported: only the full layers may have other heads, and all the same"
        raise config.error("per_layer_config", problem)
    return found[-1]


def _experts(config: Config) -> Experts:
    count = config.size("num_experts", most=MAX_EXPERTS)
    top_k, width = config.size("top_k_experts", most=count), config.size("moe_intermediate_size")
    return Experts(config, count, top_k, width, normalize=True)


def _unused_kv(config: Config) -> list[str]:
    """The published checkpoints hold K and V for the layers that share another's."""
    text = config.section("text_config") if config.get("text_config") else config
    return [rf"\blayers\.{layer}\.self_attn\.[kv]_(proj|norm)\." for layer in _sharing_layers(text)]


_NAMING = dataclasses.replace(
    NAMING,
    renames=(
        (r"(\blayers\.\d+)\.(moe\.)?experts\.", r"\1.mlp.experts."),
        (r"\.router\.proj\.", ".mlp.gate."),
        (r"\.router\.scale$", ".router.norm.weight"),
    ),
    respellings=((r"\.mlp\.experts\.", ".experts."), (r"\.mlp\.gate$", ".router.proj")),
    unused_tensors=_unused_kv,
)


def _with_towers(
    architecture: str,
    model_type: str,
    text: Callable[[Config], Decoder],
    vision: ReadVision | None = None,
) -> Family:
    def describe_text_part(config: Config) -> Decoder:
        tied = config.flag("tie_word_embeddings", True)
        return text(config.section("text_config").with_fields(tie_word_embeddings=tied))

    naming = beside_towers(_NAMING, _TOWERS)
    return text_part_family(architecture, model_type, describe_text_part, naming, vision)


FAMILY = decoder_family("Gemma4ForCausalLM", "gemma4_text", describe, _NAMING)
WITH_TOWERS = _with_towers("Gemma4ForConditionalGeneration", "gemma4", describe, read_gemma4)
UNIFIED_TEXT = decoder_family(
    "Gemma4UnifiedForCausalLM", "gemma4_unified_text", describe_unified, _NAMING
)
UNIFIED = _with_towers("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", describe_unified)
