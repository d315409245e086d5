"""Nemotron-H and Nemotron 3: each layer is one of Mamba2, attention, an MLP or experts.

Nothing is rotated, and no MLP has a gate.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.splits import (
    STATE_QKV,
    STATE_VALUES,
    WHOLE,
    Dimension,
    by_inputs,
    by_outputs,
)
from trtstack_builder.limits import CONVOLUTION_TAPS
from trtstack_builder.models.blocks import Block, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import NAMING, decoder_family
from trtstack_builder.models.experts import Mixture, sigmoid_mixture
from trtstack_builder.models.family import quotient
from trtstack_builder.models.hybrid import HybridDecoder, convolve, require_attention, state_size
from trtstack_builder.models.network import ACTIVATIONS, Network, RecurrentSizes
from trtstack_builder.models.windows import FULL, MAX_LAYERS
from trtstack_builder.operations.gate import Gate
from trtstack_builder.operations.scan import Scan

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_OLDER_FIELDS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_min": "time_step_min",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
_MAMBA = "linear_attention"
_KINDS = {"M": _MAMBA, "mamba": _MAMBA, "*": FULL, "attention": FULL, "-": "mlp", "E": "moe"}
_NAMING = dataclasses.replace(
    NAMING,
    buffers=r"^mtp\.",  # the layers for multi-token prediction only draft tokens
    renames=(
        (r"^backbone\.", "model."),
        (r"\bembeddings\.", "embed_tokens."),
        (r"\bnorm_f\.", "norm."),
    ),
    respellings=((r"^model\.", "backbone."),),
)


@dataclass(frozen=True)
class _Mamba2:
    config: Config
    sizes: RecurrentSizes

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        config, sizes = self.config, self.sizes
        width = sizes.value_width
        # in_proj makes the gate, x, B, C and the steps. C is a query, B a key and x a value.
        edges = np.cumsum([width, width, sizes.key_width, sizes.key_width, sizes.num_heads])
        gate, values, keys, queries, steps = np.split(np.arange(edges[-1]), edges[:-1])
        qkv = np.concatenate([queries, keys, values])
        layers = {f"{name}.in_proj": int(edges[-1])}
        mixed = convolve(
            net,
            f"{name}.conv1d",
            net.linear_part(f"{name}.qkv", x, layers, qkv, by_outputs(*STATE_QKV)),
            qkv - width,
            STATE_QKV,
            taps=config.size("conv_kernel", 4, most=CONVOLUTION_TAPS),
            bias=config.flag("use_conv_bias", True),
            activation="silu",
        )
        vectors = {"log_decay": "A_log", "step_bias": "dt_bias", "skip": "D"}
        y = net.apply(
            Scan,
            name,
            mixed,
            width=width,
            rates=net.linear_part(f"{name}.rates", x, layers, steps, WHOLE),
            **{
                field: net.vector(f"{name}.{stored}", sizes.num_heads, "state_heads")
                for field, stored in vectors.items()
            },
            rule="mamba2",
            num_groups=sizes.num_groups,
            group_heads=sizes.group_heads,
            key_size=sizes.key_size,
            least_step=config.positive("time_step_min", 0.001),
        )
        split = by_outputs(*STATE_VALUES)
        y = net.apply(
            Gate,
            f"{name}.norm",
            y,
            gate=net.linear_part(f"{name}.gate", x, layers, gate, split),
            activation="silu",
            norm_scale=net.vector(f"{name}.norm.weight", width, *STATE_VALUES),
            norm_size=width // sizes.num_groups,
            epsilon=RmsNorm(config).epsilon,
            norm_follows_gate=1,
        )
        width = net.dims.hidden_size
        return net.linear(f"{name}.out_proj", y, width, by_inputs(*STATE_VALUES), bias=False)


def _activation(config: Config) -> str:
    return config.choice("mlp_hidden_act", ["relu2", *ACTIVATIONS], "relu2")


@dataclass(frozen=True)
class _Mlp:
    config: Config
    dimension: Dimension = "mlp"

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        dims, bias = net.dims, self.config.flag("mlp_bias", False)
        width = dims.intermediate_size if self.dimension == "mlp" else dims.shared_expert_size
        y = net.linear(f"{name}.up_proj", x, width, by_outputs(self.dimension), bias=bias)
        y, split = net.activate(_activation(self.config), y), by_inputs(self.dimension)
        return net.linear(f"{name}.down_proj", y, dims.hidden_size, split, bias=bias)


class _Mixture(Mixture):
    """The routed experts may work on a narrower, latent form of the input."""

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        latent, bias = net.dims.expert_input_size, self.config.flag("mlp_bias", False)
        y = net.experts(
            name,
            net.linear(f"{name}.fc1_latent_proj", x, latent, WHOLE, bias=bias) if latent else x,
            net.linear(f"{name}.gate", x, self.num_experts, WHOLE, bias=False),
            _activation(self.config),
            normalize=self.normalize,
            groups=self.groups,
            is_ungated=1,
        )
        if self.scale != 1:
            y = net.scale(y, self.scale)
        if latent:
            y = net.linear(f"{name}.fc2_latent_proj", y, net.dims.hidden_size, WHOLE, bias=bias)
        return net.add(y, _Mlp(self.config, "shared_mlp")(net, f"{name}.shared_experts", x))


@dataclass(frozen=True)
class _Layer:
    norm: Block
    mixer: Block

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        return net.add(x, self.mixer(net, f"{name}.mixer", self.norm(net, f"{name}.norm", x)))


def _kinds(config: Config) -> list[str]:
    field = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    listed = config.get(field, "ME*-")
    if not isinstance(listed, list | str) or len(listed) > MAX_LAYERS:
        raise config.error(field, f"must list up to {MAX_LAYERS} layers")
    kinds = [_KINDS.get(str(kind), str(kind)) for kind in listed]
    if unknown := [kind for kind in kinds if kind not in _KINDS.values()]:
        raise config.error(field, f"is not supported: {unknown[0]} is no kind of layer")
    require_attention(config, field, kinds)
    return kinds


def _mamba(config: Config) -> _Mamba2:
    config.choice("mamba_hidden_act", ("silu", "swish"), "silu")
    unlimited = [[0, infinity] for infinity in (math.inf, {"__float__": "Infinity"}, None)]
    if config.get("time_step_limit", unlimited[0]) not in unlimited:
        raise config.error("time_step_limit", "is not supported")
    groups, heads = config.size("n_groups", 8), config.size("mamba_num_heads")
    sizes = RecurrentSizes(
        groups,
        quotient("mamba_num_heads", heads, "n_groups", groups),
        state_size(config, "ssm_state_size"),
        state_size(config, "mamba_head_dim"),
    )
    return _Mamba2(config, sizes)


def _mixture(config: Config) -> Mixture:
    config.refuse_unless(n_shared_experts=1)
    usual = sigmoid_mixture(config.with_fields(n_shared_experts=1))
    shared = config.size("moe_shared_expert_intermediate_size")
    return _Mixture(**vars(dataclasses.replace(usual, shared_width=shared)))


def describe(config: Config) -> HybridDecoder:
    renamed = {new: config.get(old) for old, new in _OLDER_FIELDS.items() if old in config.fields}
    config = config.with_defaults(**_DEFAULTS).with_fields(**renamed)
    config = config.with_fields(rms_norm_eps=config.positive("layer_norm_epsilon", 1e-5))
    config.refuse_unless(
        sliding_window=None, attention_bias=False, mamba_proj_bias=False, use_bias=False
    )
    kinds, norm, attention = _kinds(config), RmsNorm(config), SelfAttention(None)
    mamba = _mamba(config) if _MAMBA in kinds else None
    mlps: dict[str, Block] = {"moe": _mixture(config)} if "moe" in kinds else {}
    if "mlp" in kinds or not mlps:
        mlps["mlp"] = _Mlp(config)
    mixers: dict[str, Block] = {FULL: attention, **mlps, **({_MAMBA: mamba} if mamba else {})}
    return HybridDecoder(
        config,
        [Layer(norm, attention, mlp) for mlp in mlps.values()],
        blocks=[_Layer(norm, mixers[kind]) for kind in kinds],
        sizes=mamba.sizes if mamba else None,
        expert_input_size=(config.optional_size("moe_latent_size") or 0) if "moe" in kinds else 0,
    )


FAMILY = decoder_family("NemotronHForCausalLM", "nemotron_h", describe, _NAMING)
