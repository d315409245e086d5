"""Statistics, with TensorRT-LLM's field names."""

import dataclasses
import enum
import json
from dataclasses import dataclass
from typing import Any

from trtstack._executor import RequestStage


@dataclass(slots=True)
class _Stats:
    def to_json_str(self) -> str:
        """JSON with camelCase keys, as TensorRT-LLM writes it."""
        return json.dumps(dataclasses.asdict(self, dict_factory=_json_object))


def _json_object(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        _camel_case(name): value.name if isinstance(value, enum.Enum) else value
        for name, value in fields
    }


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join("MS" if word == "ms" else word.capitalize() for word in rest)


@dataclass(slots=True)
class KvCacheStats(_Stats):
    max_num_blocks: int
    free_num_blocks: int  # includes cached blocks that no request holds
    used_num_blocks: int
    tokens_per_block: int
    # Totals since the executor started.
    alloc_total_blocks: int
    alloc_new_blocks: int
    reused_blocks: int
    missed_blocks: int
    cache_hit_rate: float


@dataclass(slots=True)
class InflightBatchingStats(_Stats):
    num_scheduled_requests: int
    num_context_requests: int
    num_gen_requests: int
    num_paused_requests: int
    num_ctx_tokens: int
    avg_num_decoded_tokens_per_iter: float


@dataclass(slots=True)
class IterationStats(_Stats):
    """The state after one iteration, once its finished requests have released their blocks."""

    timestamp: str
    iter: int
    iter_latency_ms: float
    num_active_requests: int
    num_queued_requests: int
    num_completed_requests: int
    max_num_active_requests: int
    gpu_mem_usage: int
    cpu_mem_usage: int
    pinned_mem_usage: int
    kv_cache_stats: KvCacheStats
    inflight_batching_stats: InflightBatchingStats


@dataclass(slots=True)
class RequestStats(_Stats):
    id: int
    stage: RequestStage
    context_prefill_position: int
    num_generated_tokens: int
    scheduled: bool
    paused: bool


@dataclass(slots=True)
class RequestStatsPerIteration(_Stats):
    iter: int
    request_stats: list[RequestStats]


def iteration_stats_from_native(fields: dict[str, Any]) -> IterationStats:
    return IterationStats(
        kv_cache_stats=KvCacheStats(**fields.pop("kv_cache_stats")),
        inflight_batching_stats=InflightBatchingStats(**fields.pop("inflight_batching_stats")),
        **fields,
    )


def request_stats_from_native(fields: dict[str, Any]) -> RequestStatsPerIteration:
    requests = [RequestStats(**request) for request in fields["request_stats"]]
    return RequestStatsPerIteration(fields["iter"], requests)
