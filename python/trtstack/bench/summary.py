"""The figures of some runs at one load."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtstack.bench.client import Exchange
from trtstack.bench.load import Load, Run

_PERCENTILES = (50, 95, 99)


@dataclass(frozen=True, kw_only=True)
class Slo:
    """A request is good if it succeeds within every limit that is set."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    latency_ms: float | None = None
    attainment: float = 0.95  # a load meets the SLO if this share of its requests is good

    @property
    def limits(self) -> dict[str, float]:
        given = {"ttft_ms": self.ttft_ms, "tpot_ms": self.tpot_ms, "latency_ms": self.latency_ms}
        return {name: limit for name, limit in given.items() if limit is not None}


@dataclass(frozen=True)
class Summary:
    load: Load
    requests: int
    errors: dict[str, int]  # by message
    seconds: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    output_tokens_per_s_by_repeat: list[float]
    latencies: dict[str, dict[str, float]]  # by kind: the mean and the percentiles
    good_share: float | None  # None without an SLO
    goodput_per_s: float | None
    meets_slo: bool | None


def summarize(runs: Sequence[Run], load: Load, slo: Slo) -> Summary:
    exchanges = [exchange for run in runs for exchange in run.exchanges]
    answered = [exchange for exchange in exchanges if exchange.error is None]
    seconds = sum(run.seconds for run in runs)
    timings = list(map(_timing, answered))
    samples = {
        kind: [timing[kind] for timing in timings if kind in timing]
        for kind in ("ttft_ms", "tpot_ms", "latency_ms")
    }
    samples["itl_ms"] = [
        1000 * (later - earlier)
        for exchange in answered
        for earlier, later in itertools.pairwise(exchange.chunk_times)
    ]
    limits = slo.limits
    good = sum(all(t.get(kind, 0) <= limit for kind, limit in limits.items()) for t in timings)
    input_tokens = sum(exchange.input_tokens for exchange in answered)
    output_tokens = _output_tokens(answered)
    return Summary(
        load=load,
        requests=len(exchanges),
        errors=dict(Counter(e.error for e in exchanges if e.error is not None).most_common()),
        seconds=seconds,
        input_tokens=input_tokens,
        cached_tokens=sum(exchange.cached_tokens for exchange in answered),
        output_tokens=output_tokens,
        requests_per_s=len(answered) / seconds,
        input_tokens_per_s=input_tokens / seconds,
        output_tokens_per_s=output_tokens / seconds,
        output_tokens_per_s_by_repeat=[_output_tokens(r.exchanges) / r.seconds for r in runs],
        latencies={kind: _distribution(values) for kind, values in samples.items() if values},
        good_share=good / len(exchanges) if limits else None,
        goodput_per_s=good / seconds if limits else None,
        meets_slo=good / len(exchanges) >= slo.attainment if limits else None,
    )


def _output_tokens(exchanges: list[Exchange]) -> int:
    return sum(exchange.output_tokens for exchange in exchanges if exchange.error is None)


def _timing(exchange: Exchange) -> dict[str, float]:
    first, last = (1000 * (exchange.chunk_times[i] - exchange.start) for i in (0, -1))
    timing = {"ttft_ms": first, "latency_ms": last}
    if exchange.output_tokens > 1:
        timing["tpot_ms"] = (last - first) / (exchange.output_tokens - 1)
    return timing


def _distribution(values: list[float]) -> dict[str, float]:
    percentiles = zip(_PERCENTILES, np.percentile(values, _PERCENTILES).tolist(), strict=True)
    return {"mean": float(np.mean(values))} | {f"p{rank}": value for rank, value in percentiles}
