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
    # Not in TensorRT-LLM: a hybrid model's recurrent state, running and in snapshots.
    max_num_state_slots: int = 0
    used_num_state_slots: int = 0  # that requests hold
    num_state_snapshots: int = 0  # that a later request could start from


@dataclass(slots=True)
class InflightBatchingStats(_Stats):
    num_scheduled_requests: int
    num_context_requests: int
    num_gen_requests: int
    num_paused_requests: int
    num_ctx_tokens: int
    avg_num_decoded_tokens_per_iter: float


@dataclass(slots=True)
class KvTierStats(_Stats):
    """One tier below the pool. All but the sizes are totals since the executor started."""

    name: str  # "host", "disk" or "store"
    used_bytes: int
    max_bytes: int  # 0 for a store, which keeps its own limit
    hit_blocks: int
    missed_blocks: int
    written_blocks: int
    damaged_blocks: int
    errors: int


@dataclass(slots=True)
class SpecDecodingStats(_Stats):
    """Totals since the executor started."""

    num_draft_tokens: int
    num_accepted_tokens: int

    @property
    def acceptance_rate(self) -> float:
        return self.num_accepted_tokens / max(1, self.num_draft_tokens)


@dataclass(slots=True)
class PeftCacheStats(_Stats):
    """The adapters' two caches. The device's sizes are a rank's, and 0 until an adapter comes."""

    host_bytes: int
    max_host_bytes: int
    device_bytes: int
    max_device_bytes: int
    # Totals since the executor started.
    num_loads: int
    num_uploads: int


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
    kv_tier_stats: list[KvTierStats]
    spec_decoding_stats: SpecDecodingStats
    peft_cache_stats: PeftCacheStats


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
        kv_tier_stats=[KvTierStats(**tier) for tier in fields.pop("kv_tier_stats")],
        spec_decoding_stats=SpecDecodingStats(**fields.pop("spec_decoding_stats")),
        peft_cache_stats=PeftCacheStats(**fields.pop("peft_cache_stats")),
        **fields,
    )


def request_stats_from_native(fields: dict[str, Any]) -> RequestStatsPerIteration:
    requests = [RequestStats(**request) for request in fields["request_stats"]]
    return RequestStatsPerIteration(fields["iter"], requests)
