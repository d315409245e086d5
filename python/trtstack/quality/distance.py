"""How far an engine's predictions are from the unquantized model's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trtstack.engine import Engine
from trtstack.quality.corpus.windows import Window
from trtstack.quality.running import Logits, Report, scored_logits, scored_tokens

_ROWS_AT_ONCE = 8  # their float64 copies stay in the processor's cache


@dataclass(frozen=True)
class Distance:
    """KL is that of the engine from the reference, in nats a token."""

    scored_tokens: int
    perplexity: float
    reference_perplexity: float
    mean_kl: float
    p99_kl: float
    top1_agreement: float


def measure(
    engine: Engine, windows: Sequence[Window], expected: Iterable[Logits], report: Report
) -> Distance:
    """`expected` has the reference's `scored_logits`. Only one window's are held at a time."""
    scores = []
    report(0, len(windows))
    triples = zip(windows, scored_logits(engine, windows), expected, strict=True)
    for index, (window, actual, reference) in enumerate(triples):
        tokens = scored_tokens(window)
        for start in range(0, len(tokens), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            scores.append(_score(tokens[rows], actual[rows], reference[rows]))
        report(index + 1, len(windows))
    loss, reference_loss, kl, agrees = np.concatenate(scores, axis=1)
    if not np.isfinite(kl).all():
        raise ValueError("the engine's logits are not finite: build it with a wider --dtype")
    return Distance(
        scored_tokens=len(kl),
        perplexity=float(np.exp(loss.mean())),
        reference_perplexity=float(np.exp(reference_loss.mean())),
        mean_kl=float(kl.mean()),
        p99_kl=float(np.percentile(kl, 99)),
        top1_agreement=float(agrees.mean()),
    )


def _score(tokens: Window, actual: Logits, reference: Logits) -> NDArray[np.float64]:
    """[4, tokens]: both losses, the KL divergence, and whether the top tokens agree."""
    log_q, _ = _softmax(actual)
    log_p, p = _softmax(reference)
    chosen = (np.arange(len(tokens)), tokens)
    kl = np.maximum(np.einsum("ij,ij->i", p, log_p - log_q), 0)
    agrees = actual.argmax(axis=1) == reference.argmax(axis=1)
    return np.array([-log_q[chosen], -log_p[chosen], kl, agrees])


def _softmax(logits: Logits) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Log-probabilities and probabilities."""
    logs = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    weights = np.exp(logs)
    totals = weights.sum(axis=1, keepdims=True)
    return logs - np.log(totals), weights / totals
