"""Foreign names for how an engine is built and run: flags, keywords, and fields of configs.

Our own are the fields of `BuildOptions`, `QualityOptions` and `RuntimeOptions`.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtstack.compat.rules import (
    Rule,
    Settings,
    Table,
    is_neutral,
    no_effect,
    refused,
    same_as,
    switch_for,
)

BEAMS = "a search keeps the likeliest beams, and as many at every step"
ADAPTERS = "the only adapters are LoRA's"
DRAFTS = "speculate with n-grams, a draft engine, --draft-head or --mtp"
OTHER_INPUTS = "a model takes only tokens and images here: see docs/models.md"
RETENTION = "the least recently used blocks go first"
TRANSFER = "prefill and decode workers share KV through a store: see docs/scaling.md"

# By their ids in TensorRT-LLM.
LORA_MODULES = """
    attn_qkv attn_q attn_k attn_v attn_dense mlp_h_to_4h mlp_4h_to_h mlp_gate cross_attn_qkv
    cross_attn_q cross_attn_k cross_attn_v cross_attn_dense moe_h_to_4h moe_4h_to_h moe_gate
    moe_router mlp_router mlp_gate_up
    """.split()  # noqa: SIM905

_DTYPES = {"half": "float16", "float": "float32"}
_QFORMATS = {
    **dict.fromkeys(["no_quant", "none"], "full_prec"),
    **dict.fromkeys(["fp8_pc_pt", "fp8_per_channel_per_token"], "fp8"),
    "w8a16": "int8",
    "w4a16": "int4",
    "w4a16_awq": "int4_awq",
    **dict.fromkeys(["fp8_block_scales", "fp8_pb_wo"], "fp8_block"),
    "w4a16_nvfp4": "nvfp4",
    "w4a16_mxfp4": "mxfp4",
}
_READ_FROM_CHECKPOINTS = ("awq", "gptq", "compressed-tensors", "modelopt", "auto-round")
_THINKERS = "deepseek-r1 deepseek_r1 deepseek_v3 qwen3 nano-v3 glm45 kimi_k2 minimax_m2"
_REASONING_PARSERS = dict.fromkeys(_THINKERS.split(), "think") | {"openai_gptoss": "harmony"}
_TOOL_PARSERS = {"qwen3": "hermes", "qwen25": "hermes", "llama3": "llama3_json"}
_TOOL_PARSERS |= {"openai": "harmony", "qwen3_xml": "qwen3_coder", "glm4": "glm45"}
_CALIBRATION = ("calib_text", "calib_size", "calib_max_seq_length", "calib_batch_size")


def _word(value: object) -> str:
    """Of text, an enum or a torch.dtype."""
    return str(getattr(value, "name", value)).lower().removeprefix("torch.")


def _renaming(ours: str, values: Mapping[str, str]) -> Rule:
    return same_as(ours, lambda value: values.get(_word(value), _word(value)))


def _algorithm(value: object) -> Settings | None:
    if (word := _word(value)).startswith(_READ_FROM_CHECKPOINTS):
        return None
    if word in ("w4a16_gptq", "w8a16_gptq"):
        return {"qformat": f"int{word[1]}", "calibrate": True}
    return {"qformat": "int8_sq" if word.startswith("w8a8_sq") else _QFORMATS.get(word, word)}


def _calibration_text(value: Any) -> Settings | None:
    """TensorRT-LLM's default stands for ours: text that the model samples."""
    is_default = str(value).endswith("cnn_dailymail") and not Path(value).exists()
    return None if is_default else {"calib_text": os.fspath(value)}


def _world(value: object) -> Settings:
    return {} if isinstance(value, bool) or is_neutral(value, [1]) else {"tp_size": value}


def _moe_size(ours: str) -> Rule:
    return Rule(lambda value: {} if is_neutral(value, [-1]) else {ours: value}, ours=ours)


def _windows(value: Any) -> list[int]:
    """One for all layers, or a pattern that repeats. `Engine.check_windows` judges them."""
    return list(map(int, value if isinstance(value, list | tuple) else str(value).split()))


def _devices(value: Any) -> Settings:
    if not isinstance(value, list) or value != list(range(len(value))):
        raise ValueError("choose the GPUs with CUDA_VISIBLE_DEVICES")
    return {}


def _load_format(value: object) -> Settings:
    if _word(value) not in ("auto", "dummy", "safetensors", "hf"):
        raise ValueError("only safetensors are read")
    return {"random_weights": True} if _word(value) == "dummy" else {}


def _speculation_mode(value: object) -> None:
    if _word(value) not in ("none", "1", "draft_tokens_external", "lookahead_decoding"):
        raise ValueError(DRAFTS)


def _speculation(value: object) -> Settings | None:
    fields = _fields(value)

    def first(*names: str) -> Any:
        return next((fields[name] for name in names if fields.get(name) is not None), None)

    draft = first("speculative_model_dir", "speculative_model", "pytorch_weights_path", "model")
    kind = _word(first("decoding_type", "method") or "draft_model")
    if kind == "lookahead" or not fields:
        return None
    length = first("max_draft_len", "prompt_lookup_num_tokens", "num_speculative_tokens")
    settings = {} if length is None else {"max_draft_len": length}
    if kind in ("ngram", "auto"):
        return settings | {"speculate_ngram": True}
    if kind in ("drafttarget", "draft_model") and draft:
        return settings | {"draft_engine": os.fspath(draft)}
    if kind in ("eagle", "eagle3", "dflash") and draft:
        return settings | {"draft_head": os.fspath(draft)}
    if kind.endswith("mtp"):
        return settings | {"mtp": True}
    raise ValueError(DRAFTS)


def _fields(value: object) -> Settings:
    """Of a config: an object, a dict, JSON, or a YAML or JSON file."""
    if isinstance(value, str | Path):
        import yaml

        try:
            text = str(value) if str(value).startswith("{") else Path(value).read_bytes()
            value = yaml.safe_load(text) or {}
        except (OSError, yaml.YAMLError, RecursionError) as error:
            raise ValueError(f"it cannot be read: {error}") from None
    if not isinstance(value, Mapping) and not hasattr(value, "__dict__"):
        raise ValueError("it must hold options by name")
    return {str(k): v for k, v in (value if isinstance(value, Mapping) else vars(value)).items()}


def _parts(**renamed: str) -> Rule:
    """`renamed`: fields whose names mean something else outside of this config."""
    return Rule(lambda v: {renamed.get(k, k): x for k, x in _fields(v).items()}, has_parts=True)


def _all(names: str, rule: Rule) -> Table:
    return dict.fromkeys(names.split(), rule)


_HONOURED: Table = {
    **_all("extra_llm_api_options config build_config quant_config calib_config", _parts()),
    **_all("scheduler_config pytorch_backend_config lora_config", _parts()),
    "plugin_config": _parts(dtype="plugin_dtype"),
    "kv_cache_config": _parts(dtype="kv_cache_dtype", max_tokens="kv_cache_tokens"),
    "event_buffer_max_size": Rule(lambda size: {"event_buffer_max_size": size} if size else {}),
    "peft_cache_config": _parts(
        host_cache_size="lora_host_cache_size",
        device_cache_size="lora_cache_size",
        device_cache_percent="lora_cache_fraction",
    ),
    "speculative_config": Rule(_speculation),
    # The build
    "dtype": _renaming("dtype", _DTYPES),
    "qformat": _renaming("qformat", _QFORMATS),
    **_all("quant_algo quantization", Rule(_algorithm)),
    **_all(
        "kv_cache_dtype kv_cache_quant_algo",
        _renaming("kv_cache_dtype", {"none": "auto", "no_quant": "auto", "fp8_e4m3": "fp8"}),
    ),
    **_all("int8_kv_cache calibrate_kv_cache", switch_for(kv_cache_dtype="int8")),
    "fp8_kv_cache": switch_for(kv_cache_dtype="fp8"),
    "use_weight_only": switch_for(qformat="int8"),
    "weight_only_precision": _renaming("weight_only_precision", _QFORMATS),
    "use_weight_only_with_precision": _renaming("qformat", _QFORMATS),
    **_all("use_fp8 enable_fp8 use_fp8_rowwise", switch_for(qformat="fp8")),
    "use_nvfp4": switch_for(qformat="nvfp4"),
    "use_smooth_quant": switch_for(qformat="int8_sq"),
    **_all("smoothquant use_smooth_quant_plugin", Rule(switch_for(qformat="int8_sq").read)),
    "output_model_dir": same_as("output_dir"),
    "group_size": same_as("awq_block_size"),
    "calib_dataset": Rule(_calibration_text),
    "calib_batches": same_as("calib_size"),
    "batch_size": same_as("calib_batch_size"),
    "load_format": Rule(_load_format),
    "hf_revision": same_as("revision"),
    **_all("tokenizer_dir hf_model_dir", same_as("tokenizer")),
    "block_size": same_as("tokens_per_block"),
    **_all("tensor_parallel_size tp", same_as("tp_size")),
    **_all("moe_tp_size moe_tensor_parallel_size", _moe_size("moe_tp_size")),
    **_all("moe_ep_size moe_expert_parallel_size ep ep_size", _moe_size("moe_ep_size")),
    **_all("auto_parallel auto_parallel_world_size world_size", Rule(_world)),
    "auto_parallel_config": Rule(lambda value: _world(_fields(value).get("world_size"))),
    "gather_context_logits": switch_for(gather_context_logits=True),
    "gather_generation_logits": switch_for(gather_generation_logits=True),
    "gather_all_token_logits": switch_for(
        gather_context_logits=True, gather_generation_logits=True
    ),
    # The run
    "max_model_len": Rule(lambda value: {} if is_neutral(value, [-1]) else {"max_seq_len": value}),
    **_all("max_decoder_seq_len max_seq_length", same_as("max_seq_len")),
    **_all(
        "max_attention_window max_attention_window_size", same_as("max_attention_window", _windows)
    ),
    "max_beam_width": same_as("max_beam_width"),
    "lora_cache_host_memory_bytes": same_as("lora_host_cache_size"),
    "lora_cache_gpu_memory_fraction": same_as("lora_cache_fraction"),
    "max_num_seqs": same_as("max_batch_size"),
    "max_num_batched_tokens": same_as("max_num_tokens"),
    "max_tokens_in_paged_kv_cache": same_as("kv_cache_tokens"),
    **_all(
        "free_gpu_memory_fraction kv_cache_free_gpu_memory_fraction kv_cache_free_gpu_mem_fraction",
        same_as("kv_cache_fraction"),
    ),
    "gpu_memory_utilization": same_as("kv_cache_fraction", lambda v: 0.99 if float(v) == 1 else v),
    **_all(
        "enable_block_reuse kv_cache_enable_block_reuse enable_prefix_caching",
        Rule(lambda value: {"kv_reuse": not is_neutral(value, [False])}, is_switch=True),
    ),
    **_all(
        "no_enable_prefix_caching no_kv_cache_enable_block_reuse disable_kv_cache_reuse",
        switch_for(kv_reuse=False),
    ),
    **_all("capacity_scheduler_policy batch_scheduler_policy", same_as("scheduler_policy", _word)),
    "reasoning_parser": _renaming("reasoning_parser", _REASONING_PARSERS),
    **_all("tool_parser tool_call_parser", _renaming("tool_call_parser", _TOOL_PARSERS)),
    "generation_config": _renaming("generation_config", {"trtllm": "vllm"}),
}

_WITHOUT_EFFECT: Table = {
    # Kernels are chosen for each step. The KV cache is always paged, and inputs always packed.
    **no_effect("""
        gemm_plugin gpt_attention_plugin bert_attention_plugin moe_plugin lookup_plugin nccl_plugin
        gemm_swiglu_plugin gemm_allreduce_plugin fp8_rowwise_gemm_plugin low_latency_gemm_plugin
        low_latency_gemm_swiglu_plugin mamba_conv1d_plugin weight_only_quant_matmul_plugin
        weight_only_groupwise_quant_matmul_plugin plugin_dtype context_fmha context_fmha_fp32_acc
        bert_context_fmha_fp32_acc use_paged_context_fmha use_fp8_context_fmha enable_xqa
        multi_block_mode use_fused_mlp fuse_fp4_quant norm_quant_fusion reduce_fusion user_buffer
        use_custom_all_reduce allreduce_strategy pp_reduce_scatter multiple_profiles
        remove_input_padding kv_cache_type paged_kv_cache paged_state manage_weights logits_dtype
        strongly_typed backend attn_backend moe_backend moe_config torch_compile_config
        compilation_config cuda_graph_config cuda_graph_batch_sizes cuda_graph_max_batch_size
        cuda_graph_padding_enabled use_cuda_graph max_seq_len_to_capture enable_autotuner
        extended_runtime_perf_knob_config enable_overlap_scheduler disable_overlap_scheduler
        guided_decoding_backend stream_interval num_postprocess_workers postprocess_tokenizer_dir
        attention_qk_half_accumulation use_context_fmha_for_generation autotuner_enabled
        sampler_type enable_trtllm_sampler enable_mixed_sampler mixed_sampler lookahead_config
        attention_dp_config batch_wait_timeout_ms batching_type normalize_log_probs identity_plugin
        smooth_quant_gemm_plugin smooth_quant_plugins qserve_gemm_plugin rmsnorm_quantization_plugin
        layernorm_quantization_plugin quantize_per_token_plugin quantize_tensor_plugin use_uvm
        enable_trt_overlap max_seq_idle_microseconds recv_poll_period_ms force_num_profiles
    """),
    # Limits that follow from others, and sizes to tune for.
    **no_effect("""
        max_input_len max_output_len max_encoder_input_len opt_num_tokens opt_batch_size
        max_draft_len max_logprobs target_input_len target_output_len dynamic_batch_config
        context_chunking_policy enable_partial_reuse copy_on_partial_reuse swap_space
        num_medusa_layers medusa_hidden_act
        decoder_type use_runtime_defaults onboard_blocks secondary_offload_min_priority
    """),
    # Every engine takes adapters of any rank, on any modules, and their caches count bytes.
    **dict.fromkeys(
        ("lora_plugin", "dora_plugin"), Rule(lambda v: {} if is_neutral(v, [False]) else None)
    ),
    **no_effect("enable_lora fully_sharded_loras", is_switch=True),
    **no_effect("""
        lora_dir lora_target_modules max_lora_rank max_loras max_cpu_loras lora_dtype
        trtllm_modules_to_hf_modules swap_gate_up_proj_lora_b_weight num_host_module_layer
        num_device_module_layer optimal_adapter_size max_adapter_size num_put_workers
        num_ensure_workers num_copy_streams max_pages_per_block_host max_pages_per_block_device
        lora_cache_optimal_adapter_size lora_cache_max_adapter_size
    """),
    # One process builds and runs every rank, and --tp-size divides all that can be divided.
    **no_effect("""
        workers gpus_per_node cluster_key calib_tp_size calib_pp_size moe_cluster_parallel_size
        cluster_size embedding_sharding_dim embedding_parallel_mode distributed_executor_backend
    """),
    # Logs, caches, and how a build goes about its work.
    **no_effect("""
        log_level profiling_verbosity input_timing_cache output_timing_cache builder_opt workspace
        enable_build_cache enable_tqdm use_tqdm_on_load print_iter_log enable_iter_perf_stats
        enable_iter_req_stats return_perf_metrics tokenizer_mode tokenizer_max_seq_length device
        iter_stats_max_iterations request_stats_max_iterations device_map seed random_seed
        has_zero_point pre_quant_scale smoothquant_val dataset_cache_dir uvicorn_log_level
        use_refit gpt_variant qwen_type encoded_vocab
    """),
    **no_effect(
        """
        trust_remote_code fast_build strip_plan use_strip_plan weight_sparsity weight_streaming
        monitor_memory enable_debug_output use_parallel_embedding use_embedding_sharing per_token
        per_channel per_group load_by_shard load_model_on_cpu enable_chunked_prefill
        enable_chunked_context disable_chunked_context enable_attention_dp enable_expert_parallel
        enable_context_fmha_fp32_acc cuda_graph_mode enforce_eager disable_custom_all_reduce
        disable_log_stats disable_log_requests enable_auto_tool_choice no_telemetry
        fail_fast_on_attention_window_too_large use_gpu_direct_storage is_orchestrator_mode
        disable_async_output_proc disable_weight_only_quant_plugin remove_duplicated_kv_heads
        use_hf_gptq_checkpoint use_inflight_batching
        """,
        is_switch=True,
    ),
    "speculative_decoding_mode": Rule(_speculation_mode),
}

_REFUSED: Table = {
    **refused("beam_width", "ask for beams in a request, through LLM or Triton", 1),
    **refused("use_variable_beam_width_search", BEAMS, is_switch=True),
    **refused("lora_ckpt_source", "give an adapter as PEFT saves it", "hf"),
    **refused("lora_prefetch_dir", "send each task's weights with its first request"),
    **refused("enable_prompt_adapter", ADAPTERS, is_switch=True),
    **refused("parallel_config", "one process runs every rank of the engine"),
    **refused(
        "pp_size pp pipeline_parallel_size cp_size context_parallel_size data_parallel_size",
        "split the model with --tp-size, or run several copies",
        1,
    ),
    **refused(
        "medusa_choices medusa_model_dir num_medusa_heads eagle_choices eagle_posterior_threshold "
        "eagle_dynamic_tree_max_top_k decoding_config spec_dec_config",
        DRAFTS,
    ),
    **refused("eagle_use_dynamic_tree quant_medusa_head", DRAFTS, is_switch=True),
    **refused(
        "max_prompt_embedding_table_size max_multimodal_len max_prompt_adapter_token modality "
        "is_enc_dec mm_embedding_offloading cross_kv_cache_fraction use_mrope media_io_kwargs",
        OTHER_INPUTS,
    ),
    **refused("streamingllm sink_token_length", "attention keeps the model's own windows"),
    **refused("gpu_weights_percent", "weights are never offloaded, so quantize them", 1),
    **refused("cpu_offload_gb", "weights are never offloaded, so quantize them"),
    **refused(
        "quantize_lm_head", "a --qformat decides the head's format, or --fp8-head", is_switch=True
    ),
    **refused(
        "use_int8_weight_only_embedding use_meta_fp8_rowwise_recipe use_meta_recipe use_qserve",
        "choose a --qformat, which decides the format of every matrix",
        is_switch=True,
    ),
    **refused(
        "exclude_modules autoq_format auto_quantize_bits weight_compression clamp_val",
        "--max-kl or --max-size chooses which matrices keep more bits",
    ),
    **refused(
        "model_config vocab_size n_positions n_layer n_head n_kv_head n_embd inter_size hidden_act "
        "multiple_of ffn_dim_multiplier rms_norm_eps rotary_base rotary_scaling moe_num_experts "
        "moe_top_k moe_renorm_mode hf_overrides",
        "put it in the model's config.json, from which --random-weights can build alone",
    ),
    **refused(
        "ckpt_type nemo_ckpt_path nemo_rename_key meta_ckpt_dir quant_ckpt_path "
        "modelopt_quant_ckpt_path model_cls_file model_cls_name",
        "give a Hugging Face checkpoint, which may be quantized already",
        "hf",
    ),
    **refused("tokenizer_revision", "download it, and give its folder as the tokenizer", "main"),
    **refused(
        "dry_run save_config_only",
        "a build checks its options before it reads weights",
        is_switch=True,
    ),
    **refused("visualize_network debug_config", "`trtstack inspect` lists an engine's operations"),
    **refused("debug_mode", "`trtstack inspect` lists an engine's operations", is_switch=True),
    "device_ids": Rule(_devices),
    **refused("task runner", "an engine does the --task that it was built for", "auto", "generate"),
    **refused("hf_token download_dir", "set HF_TOKEN or HF_HOME in the environment"),
    **refused(
        "custom_tokenizer custom_module_dirs vocab_file tokenizer_type",
        "no code is loaded: give a folder with config.json and tokenizer.json",
    ),
    **refused("otlp_traces_endpoint", "only `trtstack serve` sends traces"),
    **refused(
        "server_role metadata_server_config_file cache_transceiver_config disagg_cluster_uri",
        TRANSFER,
    ),
}

ENGINE_OPTIONS: Table = {**_HONOURED, **_WITHOUT_EFFECT, **_REFUSED}


def settle_formats(settings: Settings) -> list[str]:
    """convert_checkpoint.py spreads the format over two flags. Returns the one that it drops."""
    if (precision := settings.pop("weight_only_precision", None)) is None:
        return []
    if settings.get("qformat") == "int8":
        if not precision.endswith("_gptq"):
            settings["qformat"] = precision
            return []
        del settings["qformat"]  # that script only reads GPTQ, and the checkpoint names its format
    return ["weight_only_precision"]


def unused_by_format(settings: Mapping[str, Any]) -> list[str]:
    """Options that TensorRT-LLM takes with any format, and that this one has no use for."""
    qformat = str(settings.get("qformat", "full_prec"))
    unused = [] if qformat.startswith(("int4", "lut4")) else ["awq_block_size"]
    if qformat == "full_prec" and settings.get("kv_cache_dtype", "auto") == "auto":
        unused += _CALIBRATION
    return [name for name in unused if name in settings]
