"""The real models that tests use, and tiny random ones that transformers itself saves."""

import copy
import json
from pathlib import Path

from support.hybrid_configs import HYBRID_CONFIGS, vary_recurrent
from support.latent_configs import LATENT_CONFIGS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"

WINDOW = 40  # more than one block of 32 tokens, and no multiple of it
_DECODER = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
}
_GEMMA = _DECODER | {"num_hidden_layers": 3, "sliding_window": WINDOW, "query_pre_attn_scalar": 48}
_GEMMA3 = _GEMMA | {
    "sliding_window_pattern": 3,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 500.0,
}
_GRANITE = _DECODER | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.07,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,  # large enough to show how it is scaled
    "tie_word_embeddings": True,
}
_MINISTRAL3 = _DECODER | {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 5000.0,
        "factor": 32.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.2,
    }
}
_GEMMA4 = _DECODER | {
    "num_hidden_layers": 2,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 128,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 4.0,
    "pad_token_id": 0,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}

# By model_type, in alphabetical order. The cuda target takes these sizes too.
TINY_CONFIGS = {
    "cohere2": _DECODER
    | {
        "num_hidden_layers": 3,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "logit_scale": 0.7,
        "attention_bias": True,
    },
    "gemma2": _GEMMA
    | {"head_dim": 128, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3": {"text_config": _GEMMA3, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "gemma3_text": _GEMMA3,
    "gemma4": {  # as the 26B model, which has experts
        "text_config": _GEMMA4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 5}
        | {"top_k_experts": 2, "moe_intermediate_size": 32}
    },
    "gemma4_text": _GEMMA4  # as E2B
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 300,
    },
    "glm4_moe": _DECODER
    | {
        "num_hidden_layers": 3,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 9,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "n_shared_experts": 2,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
    },
    "gpt2": {"vocab_size": 300, "n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": 1024},
    "gpt_oss": _DECODER
    | {
        "intermediate_size": 96,
        "sliding_window": WINDOW,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "max_position_embeddings": 131072,
    },
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": _GRANITE
    | {"intermediate_size": 64, "num_local_experts": 5, "num_experts_per_tok": 2},
    "llama": {
        "vocab_size": 300,
        "hidden_size": 256,
        "intermediate_size": 352,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
    },
    "llama4_text": _DECODER
    | {
        "num_hidden_layers": 3,
        "intermediate_size": 64,
        "intermediate_size_mlp": 192,
        "moe_layers": [0, 2],
        "num_local_experts": 4,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 64,
        "floor_scale": 20,
        "attn_scale": 0.3,
    },
    "minimax_m2": _DECODER
    | {"intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 3, "rotary_dim": 32},
    "ministral3": _MINISTRAL3,
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "mistral3": {
        "text_config": _DECODER | {"sliding_window": None},
        "vision_config": _VISION | {"head_dim": 16},
        "tie_word_embeddings": False,
    },
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmo3": _DECODER
    | {
        "num_hidden_layers": 3,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 16.0,
            "original_max_position_embeddings": 64,
        },
    },
    "phi3": _DECODER
    | {
        "hidden_size": 256,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 64,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + pair / 24 for pair in range(24)],
            "long_factor": [1 + pair / 2 for pair in range(24)],
        },
    },
    "qwen2": _DECODER
    | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": _DECODER,
    "qwen3_moe": _DECODER
    | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
    },
    "smollm3": _DECODER
    | {
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    },
}


def auto_class(config):
    """The one under which transformers computes the model's logits."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    has_vision = hasattr(config, "vision_config") or config.model_type == "mistral4"  # so listed
    return AutoModelForImageTextToText if has_vision else AutoModelForCausalLM


def save_tiny_checkpoint(folder, family, *, dtype="float32", max_shard_size="1GB", **overrides):
    """Saves a model with no tokenizer and no EOS id. `overrides` change its config."""
    import torch
    from transformers import AutoConfig

    unshipped = _DECODER | {"hidden_size": 256}
    fields = (TINY_CONFIGS | LATENT_CONFIGS | HYBRID_CONFIGS).get(family, unshipped)
    fields = fields | {"bos_token_id": None, "eos_token_id": None} | overrides
    if "text_config" in fields:
        fields["text_config"] = fields["text_config"] | {"bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(family, **copy.deepcopy(fields))
    model = auto_class(config).from_config(config)
    hidden_size = model.config.get_text_config().hidden_size
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        # transformers' own start has flat attention, zero biases and unit norms, which hide faults.
        for name, parameter in model.named_parameters():
            is_scale = parameter.dim() == 1 and name.endswith(("weight", "scale"))
            is_scale &= not family.startswith(("gemma2", "gemma3"))  # which store them less 1
            deviation = 0.2 if parameter.dim() == 1 else 1.5 * hidden_size**-0.5
            parameter.normal_(1.0 if is_scale else 0.0, deviation, generator=generator)
            vary_recurrent(family, name, parameter, generator)
            if name.endswith("sinks"):
                parameter.mul_(10).add_(3)
            if family.startswith("gemma4") and name.endswith("q_norm.weight"):
                parameter.mul_(0.15)  # nothing else scales its scores
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0.0, 0.1, generator=generator)
            if name.endswith("tid2eid"):
                buffer.random_(config.n_routed_experts, generator=generator)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 0.9, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)


def edit_json(path, *, remove=(), **fields):
    """An engine's config.json is left with no hash of its own, as the first release wrote it."""
    content = json.loads(path.read_text()) | fields
    content.pop("config_sha256", None)
    path.write_text(json.dumps({key: content[key] for key in content if key not in remove}))


def edit_tensors(checkpoint, change):
    """Has `change` alter the dict of an unsharded checkpoint's arrays, and saves the result."""
    import ml_dtypes  # noqa: F401  # teaches safetensors bfloat16
    from safetensors.numpy import load_file, save_file

    path = checkpoint / "model.safetensors"
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})
