"""Draws the capacity curve."""

from pathlib import Path

from matplotlib.figure import Figure

from trtstack.bench.summary import Slo, Summary
from trtstack.bench.sweep import capacity_of, size_of

_AXES = {
    "ttft_ms": "P95 time to first token, ms",
    "tpot_ms": "P95 time per output token, ms",
    "latency_ms": "P95 latency, ms",
}


def draw_curve(points: list[Summary], slo: Slo, path: Path) -> None:
    """One panel for each limit of the SLO. The path's suffix chooses the format."""
    figure = Figure(figsize=(1 + 4.5 * len(slo.limits), 3.8), layout="constrained")
    unit = "requests a second" if points[0].load.rate else "concurrent requests"
    best = capacity_of(points)
    verdict = f"{size_of(best.load):.3g} {unit} meet the SLO" if best else "No load meets the SLO"
    figure.suptitle(f"{verdict}. Labels give the load.")
    for index, (kind, limit) in enumerate(slo.limits.items(), 1):
        axes = figure.add_subplot(1, len(slo.limits), index)
        shown = [point for point in points if kind in point.latencies]
        xs = [point.output_tokens_per_s for point in shown]
        ys = [point.latencies[kind]["p95"] for point in shown]
        axes.plot(xs, ys, color="lightgray", zorder=0)
        axes.scatter(xs, ys, c=["tab:blue" if point.meets_slo else "tab:red" for point in shown])
        for point, x, y in zip(shown, xs, ys, strict=True):
            label = f"{size_of(point.load):.3g}"
            axes.annotate(label, (x, y), (-5, 3), textcoords="offset points", ha="right")
        axes.axhline(limit, color="tab:red", linestyle="--", linewidth=1)
        axes.set(xlabel="Output tokens/s", ylabel=_AXES[kind], xlim=(0, None), ylim=(0, None))
    figure.savefig(path)
