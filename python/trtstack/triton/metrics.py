"""The executor's statistics as Triton metrics, under TensorRT-LLM's names where it has them."""

from collections.abc import Iterator
from typing import Any

import triton_python_backend_utils as triton

from trtstack.executor import IterationStats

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


class Metrics:
    def __init__(self, model: str, version: str) -> None:
        self._labels = {"model": model, "version": version}
        self._families = {
            name: triton.MetricFamily(
                name=f"nv_trt_llm_{name}_metrics", description=text, kind=triton.MetricFamily.GAUGE
            )
            for name, (_, text) in _FAMILIES.items()
        }
        self._gauges: dict[tuple[str, str], Any] = {}
        self._shown: dict[tuple[str, str], float] = {}

    def show(self, step: IterationStats) -> None:
        for family, values in _readings(step):
            for label, value in values.items():
                self._set(family, label, value)

    def close(self) -> None:
        """Triton wants a family's metrics gone before the family."""
        self._gauges.clear()
        self._families.clear()

    def _set(self, family: str, label: str, value: float) -> None:
        key = family, label
        if key not in self._gauges:
            labels = self._labels | {_FAMILIES[family][0]: label}
            self._gauges[key] = self._families[family].Metric(labels=labels)
        if self._shown.get(key, 0) != value:  # setting is a call into the server's process
            self._gauges[key].set(value)
            self._shown[key] = value


def _readings(step: IterationStats) -> Iterator[tuple[str, dict[str, float]]]:
    batch, pool, drafts = (
        step.inflight_batching_stats,
        step.kv_cache_stats,
        step.spec_decoding_stats,
    )
    yield "general", {"iteration_counter": step.iter}
    yield (
        "request",
        {
            "active": step.num_active_requests,
            "max": step.max_num_active_requests,
            "waiting": step.num_queued_requests,
            "scheduled": batch.num_scheduled_requests,
            "context": batch.num_context_requests,
        },
    )
    yield (
        "runtime_memory",
        {"cpu": step.cpu_mem_usage, "gpu": step.gpu_mem_usage, "pinned": step.pinned_mem_usage},
    )
    yield (
        "kv_cache_block",
        {
            "max": pool.max_num_blocks,
            "free": pool.free_num_blocks,
            "used": pool.used_num_blocks,
            "fraction": pool.used_num_blocks / pool.max_num_blocks,
            "tokens_per": pool.tokens_per_block,
            "reused": pool.reused_blocks,
        },
    )
    yield (
        "inflight_batcher",
        {
            "total_context_tokens": batch.num_ctx_tokens,
            "generation_requests": batch.num_gen_requests,
            "paused_requests": batch.num_paused_requests,
        },
    )
    yield (
        "speculative_decoding",
        {"drafted": drafts.num_draft_tokens, "accepted": drafts.num_accepted_tokens},
    )
    for tier in step.kv_tier_stats:
        counts = ("used_bytes", "hit_blocks", "missed_blocks", "written_blocks", "errors")
        yield "kv_cache_tier", {f"{tier.name}_{count}": getattr(tier, count) for count in counts}
