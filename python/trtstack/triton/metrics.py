"""The executor's statistics as Triton metrics, under TensorRT-LLM's names where it has them."""

import struct
from collections.abc import Iterator

from trtstack.executor import IterationStats

PERIOD = 0.1  # seconds between readings

# Each family's name between nv_trt_llm_ and _metrics, its label, and its description.
_FAMILIES = {
    "request": ("request_type", "Requests, in the latest step"),
    "runtime_memory": ("memory_type", "Bytes in use"),
    "kv_cache_block": ("kv_cache_block_type", "Blocks of the KV pool"),
    "inflight_batcher": ("inflight_batcher_specific_metric", "The latest step's batch"),
    "general": ("general_type", "Steps"),
    "speculative_decoding": ("token_type", "Draft tokens since the model was loaded"),
    "kv_cache_tier": ("kv_cache_tier_type", "Blocks and bytes in the tiers below the KV pool"),
}


def readings(step: IterationStats) -> Iterator[tuple[str, str, str, str, float]]:
    """Each gauge's family, description, label, label's value and number."""
    for family, values in _values(step).items():
        label, description = _FAMILIES[family]
        for kind, value in values.items():
            yield f"nv_trt_llm_{family}_metrics", description, label, kind, value


def packed_readings(step: IterationStats) -> Iterator[bytes]:
    for *names, value in readings(step):
        yield from (str(name).encode() for name in names)
        yield struct.pack("d", value)


def _values(step: IterationStats) -> dict[str, dict[str, float]]:
    batch, pool = step.inflight_batching_stats, step.kv_cache_stats
    return {
        "general": {"iteration_counter": step.iter},
        "request": {
            "active": step.num_active_requests,
            "max": step.max_num_active_requests,
            "waiting": step.num_queued_requests,
            "scheduled": batch.num_scheduled_requests,
            "context": batch.num_context_requests,
        },
        "runtime_memory": {
            "cpu": step.cpu_mem_usage,
            "gpu": step.gpu_mem_usage,
            "pinned": step.pinned_mem_usage,
        },
        "kv_cache_block": {
            "max": pool.max_num_blocks,
            "free": pool.free_num_blocks,
            "used": pool.used_num_blocks,
            "fraction": pool.used_num_blocks / pool.max_num_blocks,
            "tokens_per": pool.tokens_per_block,
            "reused": pool.reused_blocks,
        },
        "inflight_batcher": {
            "total_context_tokens": batch.num_ctx_tokens,
            "generation_requests": batch.num_gen_requests,
            "paused_requests": batch.num_paused_requests,
        },
        "speculative_decoding": {
            "drafted": step.spec_decoding_stats.num_draft_tokens,
            "accepted": step.spec_decoding_stats.num_accepted_tokens,
        },
        "kv_cache_tier": {
            f"{tier.name}_{count}": getattr(tier, count)
            for tier in step.kv_tier_stats
            for count in ("used_bytes", "hit_blocks", "missed_blocks", "written_blocks", "errors")
        },
    }
