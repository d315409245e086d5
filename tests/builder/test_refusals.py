"""Whatever cannot be built faithfully is refused by name."""

import numpy as np
import pytest

from support.checkpoints import edit_json, edit_tensors

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("llama", {"model_type": "mamba"}, "mamba is not supported"),
        ("llama", {"model_type": None}, "names no model"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ("llama", {"model_type": "own", "auto_map": {"AutoModel": "a.B"}}, "auto_map is never run"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ("llama", {"sliding_window": 128}, "sliding_window = 128"),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "mish"}, 'hidden_act = "mish"'),
        ("llama", {"rope_scaling": {"type": "dynamic", "alpha": 1000}}, ".alpha = 1000"),
        ("llama", {"rope_scaling": {"type": "yarn", "extrapolation_factor": 2}}, "extrapolation"),
        (
            "llama",
            {"rope_scaling": {"type": "yarn"}, "rope_parameters": {"rope_theta": 1e6}},
            "hidden by rope_scaling",
        ),
        ("llama", {"attention_chunk_size": 64}, "attention_chunk_size"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", {"rope_parameters": {"rope_type": "axial"}}, '.rope_type = "axial"'),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_scaling": {"factor": 8.0}}, "rope_scaling.factor"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "share one RoPE"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"rope_theta": "1e4"}, "rope_theta"),
        ("llama", {"rope_theta": None}, "rope_theta is missing"),
        ("llama", {"head_dim": 33}, "even size, not 33"),
        ("llama", {"num_key_value_heads": 3}, "not a multiple of num_key_value_heads = 3"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"vocab_size": 0}, "vocab_size = 0"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"tie_word_embeddings": "false"}, "true or false"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("mistral", {"sliding_window": 0}, "sliding_window = 0"),
        ("mistral", {"layer_types": ["full_attention"]}, "must list all 2 layers"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok = 5"),
        ("mixtral", {"num_local_experts": 10**6}, "num_local_experts"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "linear_attention is neither"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("qwen2", {"rope_scaling": {"mrope_section": [8, 12, 12]}}, "mrope_section"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "no sliding_window is in use"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "shared_expert"),
        ("qwen3_moe", {"mlp_only_layers": "1"}, "mlp_only_layers"),
        ("phi3", {"partial_rotary_factor": 0.5}, "must be a list of 16 positive numbers"),
        ("phi3", {"partial_rotary_factor": 2}, "partial_rotary_factor = 2"),
        ("phi3", {"rope_scaling": {"type": "su", "long_mscale": 1.2}}, "long_mscale"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"final_logit_softcapping": -1}, "final_logit_softcapping = -1"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 9.0}}, "rope_parameters.rope_theta"),
        ("gemma3", {"text_config": {"head_dim": "x"}}, "text_config.head_dim"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "no KV to share"),
        ("gemma4_text", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config.1"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 32}}}, "and all the same"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit = 0"),
        ("llama4_text", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type of yarn"),
        ("llama4_text", {"layer_types": ["sliding_attention"] * 3}, "nor chunked_attention"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("glm4_moe", {"n_group": 2}, "n_group = 2 must divide the 9 experts"),
        ("glm4_moe", {"topk_group": 4}, "topk_group = 4"),
        ("glm4_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok = 7"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("cohere2", {"use_qk_norm": True}, "use_qk_norm"),
        ("cohere2", {"sliding_window": None}, "sliding_window"),
        ("ministral3", {"rope_parameters": {}}, "original_max_position_embeddings"),
        ("olmo3", {"clip_qkv": 8}, "clip_qkv"),
        ("olmo3", {"rope_parameters": {"rope_theta": 500}}, "belongs under full_attention"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
        ("mistral3", {"text_config": {"model_type": "qwen3"}}, "text_config.model_type"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_embd = 128 is not a multiple of n_head = 5"),
    ],
)
def test_config(family, fields, named, config_only, refusal):
    assert named in refusal(config_only(family, **fields))


@pytest.mark.parametrize(
    ("options", "fields", "named"),
    [
        ({"target": "rocm"}, {}, "--target rocm is not supported"),
        ({"qformat": "w4a8_awq"}, {}, "--qformat w4a8_awq is not supported"),
        ({"kv_cache_dtype": "int4"}, {}, "--kv-cache-dtype int4 is not supported"),
        ({"kv_cache_dtype": "int8", "target": "cuda"}, {}, "int8 is not supported on the cuda"),
        ({"tokens_per_block": 24}, {}, "--tokens-per-block 24"),
        ({"max_batch_size": 40000}, {}, "from 1 to 32768, not 40000"),
        ({"max_batch_size": 0}, {}, "--max-batch-size must be"),
        ({"max_seq_len": 1025}, {}, "1025 exceeds the model's 1024"),
        ({"revision": "main"}, {}, "--revision applies to hub models"),
        ({"target": "cuda", "dtype": "float32"}, {}, "--dtype float32"),
        ({"target": "cuda"}, {"head_dim": 80}, "80, but the cuda target supports 64, 96, 128, 256"),
        ({"target": "cuda"}, {"intermediate_size": 100}, "100, but the cuda target needs a"),
        ({"target": "cuda"}, {"family": "gemma2", "head_dim": 64}, "128, 256 with attn_logit_soft"),
        ({"target": "cuda"}, {"family": "mixtral", "num_local_experts": 513}, "up to 512"),
        ({"target": "cuda"}, {"family": "qwen3_moe", "moe_intermediate_size": 40}, "expert size"),
        ({"qformat": "int4_awq"}, {"family": "qwen3_moe", "moe_intermediate_size": 40}, "40 col"),
    ],
)
def test_options(options, fields, named, config_only, refusal):
    assert named in refusal(config_only(**fields), **options)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(64, np.float32)}, "unexpected tensors"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(256, np.float32)}, "unexpected tensors"),
        ({"lm_head.weight": np.ones((299, 256), np.float32)}, "[299, 256], not [300, 256]"),
        ({UP: np.ones((352, 128), np.float32)}, "[352, 128], not [352, 256]"),
        ({UP: np.ones((352, 256), np.int8)}, "is I8"),
        ({UP: np.full((352, 256), np.nan, np.float32)}, "NaN or infinite"),
        ({"model.norm.weight": np.full(256, np.inf, np.float32)}, "NaN or infinite"),
    ],
)
def test_tensors(change, named, tiny_llama, copy_of, refusal):
    edit_tensors(folder := copy_of(tiny_llama), lambda tensors: tensors.update(change))
    message = refusal(folder, qformat="int4")
    assert named in message and next(iter(change)) in message


def test_missing_weights_are_reported_together(tiny_llama, copy_of, refusal):
    edit_tensors(folder := copy_of(tiny_llama), lambda t: (t.pop(UP), t.pop("model.norm.weight")))
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert f"missing weights: {UP}, model.norm.weight, lm_head.weight" in refusal(folder)


def test_pickled_weights(config_only, refusal):
    ((folder := config_only()) / "pytorch_model.bin").write_bytes(b"")
    assert "Pickled weights (pytorch_model.bin) are never loaded" in refusal(folder)


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
def test_truncated_weights(kept_bytes, tiny_llama, copy_of, refusal):
    path = copy_of(tiny_llama) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert f"{path} is damaged" in refusal(path.parent)


def test_missing_shard(tiny_checkpoint, copy_of, refusal):
    folder = copy_of(tiny_checkpoint("llama", max_shard_size="1MB"))
    (shard := max(folder.glob("*.safetensors"))).unlink()
    assert f"lacks {shard.name}" in refusal(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_point_outside(absolute, tiny_llama, copy_of, config_only, refusal):
    outside, folder = copy_of(tiny_llama) / "model.safetensors", config_only()
    (index := folder / "model.safetensors.index.json").write_text("{}")
    name = str(outside) if absolute else f"../{outside.parent.name}/{outside.name}"
    edit_json(index, weight_map={UP: name})
    assert "outside the checkpoint" in refusal(folder)


@pytest.mark.parametrize("content", ["", "{", "[]"])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_damaged_json(name, content, config_only, refusal):
    ((folder := config_only()) / name).write_text(content)
    assert name in refusal(folder, random_weights=True)


def test_paths_that_are_not_checkpoints(tmp_path, tiny_llama, engine_for, config_only, refusal):
    assert "does not exist" in refusal(str(tmp_path / "absent"))
    assert "has no config.json" in refusal(tmp_path)
    assert "give the checkpoint's folder" in refusal(tiny_llama / "model.safetensors")
    assert "is a built engine" in refusal(engine_for(tiny_llama))
    assert "--random-weights" in refusal(config_only())
    assert "no such folder, and no such model" in refusal("not a name")
