"""Plain-text tables, which read the same in a terminal, a pipe and a bug report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def evaluation_rows(evaluation: Mapping[str, Any]) -> list[tuple[str, str]]:
    fields = {**evaluation, "text": evaluation["text"] or "the model's own samples"}
    templates = {
        "KL": "mean {mean_kl:.4g}, 99th percentile {p99_kl:.4g}, from {reference}",
        "Top token": "the same at {top1_agreement:.1%} of positions",
        "Perplexity": "{perplexity:.3f}, against {reference_perplexity:.3f} unquantized",
        "Scored on": "{scored_tokens:,} tokens of {text}, in {windows} windows of {length}",
    }
    return [(name, template.format_map(fields)) for name, template in templates.items()]
