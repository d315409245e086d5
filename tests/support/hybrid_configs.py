"""Tiny models with recurrent layers, by model_type. The cuda target takes these sizes too."""

_COMMON = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "pad_token_id": None,
}
_QWEN = _COMMON | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
    "rms_norm_eps": 0.001,  # large enough to show which norms have it
}
_MROPE = {"rope_theta": 5000.0, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 128}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}

HYBRID_CONFIGS = {
    "qwen3_5": {
        "text_config": _QWEN | {"rope_parameters": _MROPE | {"rope_type": "default"}},
        "vision_config": _VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {"text_config": _QWEN | _QWEN_EXPERTS, "vision_config": _VISION},
    "qwen3_next": _QWEN | _QWEN_EXPERTS | {"mlp_only_layers": [1]},
    "nemotron_h": _COMMON
    | _EXPERTS
    | {
        "hybrid_override_pattern": "ME*-M",
        "head_dim": 64,
        "n_groups": 2,
        "mamba_num_heads": 4,
        "mamba_head_dim": 48,
        "time_step_min": 0.05,
        "n_routed_experts": 6,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "moe_shared_expert_intermediate_size": 128,
    },
    "lfm2": _COMMON
    | {
        "hidden_size": 128,
        "intermediate_size": 160,
        "block_multiple_of": 64,
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
    },
}


def vary_recurrent(family, name, parameter, generator):
    """Of one drawn like any other model's. Heads then remember from one token to thousands."""
    if name.endswith("A_log"):
        parameter.uniform_(-8, 0.5, generator=generator)
    elif name.endswith("dt_bias"):
        parameter.mul_(5).sub_(1)
    elif name.endswith(("conv1d.weight", "conv.conv.weight")):
        parameter.normal_(0, 0.5, generator=generator)
    elif family.startswith(("qwen3_5", "qwen3_next")) and name.endswith("norm.weight"):
        parameter.sub_(0 if "linear_attn" in name else 1)  # the others are stored less 1
