"""Prometheus metrics. Only the event loop touches them, so counting a token takes no lock."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from trtstack.executor import IterationStats, KvCacheStats
from trtstack.frontend.admission import Admission
from trtstack.frontend.vllm_metrics import as_vllm
from trtstack.llm import LLM

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
_PHASES = {
    "queue": "From a prompt's arrival at the executor to its first step",
    "prefill": "From a request's first step to its first token",
    "decode": "From a request's first token to its last",
}
_TIER_TOTALS = {
    "hit_blocks": "Blocks fetched from the tier",
    "missed_blocks": "Blocks that the tier lacked",
    "written_blocks": "Blocks written to the tier",
    "damaged_blocks": "Blocks that failed their check",
    "errors": "Reads and writes that failed",
}


class Histogram:
    """The library's own cannot count one value several times, and is slower."""

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def family(self, name: str, help_text: str) -> Metric:
        bounds = [*map(str, self._bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return HistogramMetricFamily(f"trtstack_{name}", help_text, buckets, self._sum)


class Metrics:
    """One engine's. `model` is their label."""

    def __init__(self, llm: LLM, model: str) -> None:
        self.model = model
        self.time_to_first_token = Histogram()
        self.inter_token_latency = Histogram()
        self.request_duration = Histogram()
        self.phases = {name: Histogram() for name in _PHASES}
        self.prompt_length, self.output_length = Histogram(_TOKENS), Histogram(_TOKENS)
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0
        self.finish_reasons = Counter(stop=0, length=0, abort=0)
        self._llm = llm
        self._preemptions = 0
        self._latest = None if llm.pooling else llm.executor.initial_stats()

    def poll(self) -> None:
        """Must run before the executor's buffer of statistics wraps."""
        for stats in self._llm.get_stats():
            self._preemptions += stats.inflight_batching_stats.num_paused_requests
            self._latest = stats

    @property
    def kv_cache(self) -> KvCacheStats | None:
        """As of the latest poll. An engine that embeds or scores has none."""
        return self._latest.kv_cache_stats if self._latest else None

    def labelled(self) -> Iterator[tuple[Metric, dict[str, str]]]:
        """Each family, ours and then vLLM's, with the labels that say whose it is."""
        ours = list(self.collect())
        theirs = list(as_vllm(ours, self.kv_cache))
        yield from ((family, {"model": self.model}) for family in ours)
        yield from ((family, {"model_name": self.model, "engine": "0"}) for family in theirs)

    def collect(self) -> Iterator[Metric]:
        yield self.time_to_first_token.family(
            "time_to_first_token_seconds", "From a request's arrival to a sequence's first token"
        )
        yield self.inter_token_latency.family(
            "inter_token_latency_seconds", "Between the tokens of a sequence"
        )
        yield self.request_duration.family(
            "request_duration_seconds", "From a request's arrival to its last token"
        )
        for name, help_text in _PHASES.items():
            yield self.phases[name].family(f"{name}_time_seconds", help_text)
        yield self.prompt_length.family("prompt_length", "Tokens in a prompt")
        yield self.output_length.family("output_length", "Tokens that a request generated")
        yield _total("prompt_tokens", "Prompt tokens", self.prompt_tokens)
        yield _total("cached_tokens", "Prompt tokens that were not computed", self.cached_tokens)
        yield _total("generated_tokens", "Generated tokens", self.generated_tokens)
        yield _totals("sequences", "Ended sequences", "finish_reason", self.finish_reasons)
        yield _total("preemptions", "Sequences paused for lack of KV blocks", self._preemptions)
        if self._latest is not None:
            yield from _executor_metrics(self._latest)
            yield from _tier_metrics(self._latest)


class ServerMetrics(Collector):
    """Those of every engine, and those that belong to none."""

    def __init__(self, engines: Sequence[Metrics], admission: Admission) -> None:
        self.error_statuses: Counter[str] = Counter()
        self._engines = engines
        self._admission = admission
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def poll(self) -> None:
        for engine in self._engines:
            engine.poll()

    def render(self) -> bytes:
        self.poll()
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for engine in self._engines:
            for family, labels in engine.labelled():
                samples, family.samples = family.samples, []
                families.setdefault(family.name, family).samples += [
                    sample._replace(labels=labels | sample.labels) for sample in samples
                ]
        yield from families.values()
        yield _totals("errors", "Requests that got an error", "status", self.error_statuses)
        yield _gauge("held_sequences", "Accepted and not yet answered", self._admission.sequences)


def _executor_metrics(stats: IterationStats) -> Iterator[Metric]:
    kv, drafts = stats.kv_cache_stats, stats.spec_decoding_stats
    batch = stats.inflight_batching_stats.num_scheduled_requests if stats.num_active_requests else 0
    yield _gauge("requests_running", "Requests that have started", stats.num_active_requests)
    yield _gauge("requests_waiting", "Requests in the queue", stats.num_queued_requests)
    yield _gauge("batch_size", "Sequences in the latest step", batch)
    yield _gauge("kv_blocks", "Blocks in the KV pool", kv.max_num_blocks)
    yield _gauge("kv_blocks_used", "Blocks that requests hold", kv.used_num_blocks)
    usage = kv.used_num_blocks / max(1, kv.max_num_blocks)
    yield _gauge("kv_usage_ratio", "The part of the KV pool that requests hold", usage)
    if kv.max_num_state_slots:
        yield _gauge("state_slots", "Slots of recurrent state", kv.max_num_state_slots)
        yield _gauge("state_slots_used", "Slots that requests hold", kv.used_num_state_slots)
        yield _gauge("state_snapshots", "Cached snapshots of state", kv.num_state_snapshots)
    yield _total("kv_reused_blocks", "Prompt blocks that were cached", kv.reused_blocks)
    yield _total("kv_missed_blocks", "Prompt blocks that were computed", kv.missed_blocks)
    yield _total("draft_tokens", "Tokens drafted", drafts.num_draft_tokens)
    yield _total("accepted_draft_tokens", "Drafted tokens kept", drafts.num_accepted_tokens)


def _tier_metrics(stats: IterationStats) -> Iterator[Metric]:
    def by_tier(field: str) -> dict[str, int]:
        return {tier.name: getattr(tier, field) for tier in stats.kv_tier_stats}

    for field, help_text in _TIER_TOTALS.items():
        yield _totals(f"kv_tier_{field}", help_text, "tier", by_tier(field))
    for field, help_text in (("used_bytes", "Bytes held"), ("max_bytes", "The tier's capacity")):
        family = GaugeMetricFamily(f"trtstack_kv_tier_{field}", help_text, labels=["tier"])
        for tier, value in by_tier(field).items():
            family.add_metric([tier], value)
        yield family


def _gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"trtstack_{name}", help_text, value)


def _total(name: str, help_text: str, value: float) -> Metric:
    return CounterMetricFamily(f"trtstack_{name}", help_text, value)


def _totals(name: str, help_text: str, label: str, values: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"trtstack_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
