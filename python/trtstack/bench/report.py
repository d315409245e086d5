"""Summaries as rows of text."""

from trtstack.bench.summary import Summary

_NAMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "ITL", "latency_ms": "Latency"}
_BAR_WIDTH = 24
_ERRORS_SHOWN = 3


def totals_rows(point: Summary) -> list[tuple[str, str]]:
    failed, repeats = sum(point.errors.values()), point.output_tokens_per_s_by_repeat
    spread = f", {min(repeats):,.1f} to {max(repeats):,.1f} by repeat" if len(repeats) > 1 else ""
    cached = point.cached_tokens / max(1, point.input_tokens)
    rows = [
        ("Load", str(point.load)),
        ("Requests", f"{point.requests} in {point.seconds:.2f} s, {failed} failed"),
        ("Input", f"{point.input_tokens_per_s:,.1f} tokens/s, {cached:.0%} from the cache"),
        ("Output", f"{point.output_tokens_per_s:,.1f} tokens/s{spread}"),
    ]
    if point.goodput_per_s is not None:
        good = f"{point.goodput_per_s:.3g} requests/s, {point.good_share:.0%} within the SLO"
        rows.append(("Goodput", good))
    errors = list(point.errors.items())[:_ERRORS_SHOWN]
    return rows + [("Error", f"{count} x {' '.join(text.split())}") for text, count in errors]


def latency_rows(point: Summary) -> list[tuple[str, ...]]:
    return [
        ("ms", "Mean", "P50", "P95", "P99"),
        *(
            (name, *(f"{value:,.2f}" for value in point.latencies[kind].values()))
            for kind, name in _NAMES.items()
            if kind in point.latencies
        ),
    ]


def curve_rows(points: list[Summary]) -> list[tuple[str, ...]]:
    """The capacity curve, with a bar for each load's throughput."""
    highest = max(point.output_tokens_per_s for point in points) or 1

    def row(point: Summary) -> tuple[str, ...]:
        p95 = (point.latencies.get(kind, {}).get("p95", 0) for kind in ("ttft_ms", "tpot_ms"))
        length = round(_BAR_WIDTH * point.output_tokens_per_s / highest)
        return (
            str(point.load),
            *(f"{value:,.1f}" for value in p95),
            f"{point.good_share:.0%}",
            str(sum(point.errors.values())),
            f"{point.output_tokens_per_s:,.1f}",
            ("#" if point.meets_slo else ".") * length,
        )

    header = ("Load", "P95 TTFT", "P95 TPOT", "Good", "Errors", "Tokens/s", "(# meets the SLO)")
    return [header, *map(row, points)]
