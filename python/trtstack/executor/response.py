"""What the executor gives back. Without beam search, a list "per beam" holds one entry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from trtstack._executor import ErrorKind, FinishReason
from trtstack.executor.scored_tokens import ScoredTokens

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from trtstack._executor import SharedValues, _Response

_FINISH_REASONS = {reason.value: reason for reason in FinishReason}


@dataclass(slots=True)
class TimingMetrics:
    """Readings of the steady clock: subtract one from another."""

    arrival_time: timedelta
    first_scheduled_time: timedelta | None = None
    first_token_time: timedelta | None = None
    last_token_time: timedelta | None = None


@dataclass(slots=True)
class KvCacheMetrics:
    num_total_allocated_blocks: int
    num_new_allocated_blocks: int
    num_reused_blocks: int
    num_missed_blocks: int

    @property
    def kv_cache_hit_rate(self) -> float:
        return self.num_reused_blocks / max(1, self.num_reused_blocks + self.num_missed_blocks)


@dataclass(slots=True)
class SpeculativeDecodingMetrics:
    total_draft_tokens: int = 0
    total_accepted_draft_tokens: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.total_accepted_draft_tokens / max(1, self.total_draft_tokens)


@dataclass(slots=True)
class RequestPerfMetrics:
    timing_metrics: TimingMetrics
    kv_cache_metrics: KvCacheMetrics
    speculative_decoding: SpeculativeDecodingMetrics = field(
        default_factory=SpeculativeDecodingMetrics
    )


@dataclass(slots=True)
class Result:
    """Progress of one sequence of a request."""

    is_final: bool  # the request's last response: all its sequences have ended
    # Per beam. Streaming: the tokens not yet sent. Otherwise the prompt, unless excluded, and more.
    output_token_ids: list[list[int]]
    finish_reasons: list[FinishReason]  # per beam
    sequence_index: int = 0
    is_sequence_final: bool = False
    decoding_iter: int = 0
    end_token: int | None = None  # which end id ended the sequence
    num_cached_tokens: int = 0  # prompt tokens that this request did not compute

    # None unless the request's OutputConfig asks for them.
    log_probs: list[list[float]] | None = None  # per beam; every generated token so far
    cum_log_probs: list[float] | None = None  # per beam
    context_logits: NDArray[np.float32] | None = None  # [prompt tokens, vocab]; first response
    generation_logits: NDArray[np.float32] | None = None  # [beam, this response's tokens, vocab]
    request_perf_metrics: RequestPerfMetrics | None = None
    top_log_probs: ScoredTokens | None = None  # this response's tokens, then the end token
    prompt_log_probs: ScoredTokens | None = None  # from the second token on; first response

    # Of a search: each beam as a sequence of its own, best first, with all of its output so far.
    beams: list[Result] | None = None
    beam_score: float | None = None  # of one of those

    # From the request's arrival to its first step. In each sequence's first response.
    queue_seconds: float | None = field(default=None, compare=False)


@dataclass(slots=True)
class Response:
    """Either a result or an error. An error is the request's last response."""

    request_id: int
    _outcome: Result | str
    client_id: int | None = None
    error_kind: ErrorKind | None = None  # whether the request or the engine was at fault

    def has_error(self) -> bool:
        return isinstance(self._outcome, str)

    @property
    def error_msg(self) -> str:
        """Empty when there is no error."""
        return self._outcome if isinstance(self._outcome, str) else ""

    @property
    def result(self) -> Result:
        if isinstance(self._outcome, str):
            raise RuntimeError(f"request {self.request_id} has no result: {self._outcome}")
        return self._outcome


class _SharingResult(Result):
    """Some of its lists are shared with other results, and are made only when they are read."""

    __slots__ = ("_shared",)
    _shared: Mapping[str, Callable[[], object]]

    def __getattr__(self, name: str) -> object:  # called only for a field that is not set
        if name == "_shared" or name not in self._shared:
            raise AttributeError(f"Result has no attribute {name!r}")
        value = self._shared[name]()
        # A stream's results repeat each other: if each kept its list, they would grow as a square.
        if self.is_sequence_final or name == "prompt_log_probs":
            setattr(self, name, value)
        return value

    def __reduce__(self) -> tuple[type[Result], tuple[object, ...]]:
        return Result, tuple(getattr(self, part.name) for part in fields(self))


def response_from_native(native: _Response) -> Response:
    # This runs for every streamed token, hence the positional arguments.
    request_id, client_id, error, is_final, tokens, reason = native[:6]
    if error is not None:
        return Response(request_id, error[0], client_id, error[1])
    finish_reasons, outputs = [_FINISH_REASONS[reason]], native[11]
    if not outputs and isinstance(tokens, list):
        return Response(
            request_id, Result(is_final, [tokens], finish_reasons, *native[6:11]), client_id
        )

    outputs["tokens"], beams = tokens, outputs.pop("beams", None)
    shared = {
        name: functools.partial(_read_shared, make, outputs.pop(key))
        for key, (name, make) in _FIELDS.items()
        if callable(outputs.get(key))
    }
    result = (_SharingResult if shared else Result)(is_final, [], finish_reasons, *native[6:11])
    for key, value in outputs.items():
        name, make = _FIELDS[key]
        setattr(result, name, make(value))
    if isinstance(result, _SharingResult):
        result._shared = shared
        for name in shared:
            delattr(result, name)
    if beams is not None:
        _add_beams(result, [response_from_native(beam).result for beam in beams])
    return Response(request_id, result, client_id)


def _add_beams(result: Result, beams: list[Result]) -> None:
    result.beams = beams
    for name in ("output_token_ids", "finish_reasons", "log_probs", "cum_log_probs"):
        if getattr(beams[0], name) is not None:
            setattr(result, name, [getattr(beam, name)[0] for beam in beams])
    for beam in beams:
        beam.context_logits, beam.prompt_log_probs = result.context_logits, result.prompt_log_probs
        beam.request_perf_metrics = result.request_perf_metrics
    if rows := [beam.generation_logits[0] for beam in beams if beam.generation_logits is not None]:
        import numpy as np  # here, so that programs which ask for no arrays start sooner

        longest = max(map(len, rows))
        padded = [np.pad(each, [(0, longest - len(each)), (0, 0)]) for each in rows]
        result.generation_logits = np.stack(padded)


def _read_shared(make: Callable[[Any], object], values: SharedValues) -> object:
    return make(values())


def _perf_metrics(parts: dict[str, Any]) -> RequestPerfMetrics:
    times = parts["timing_metrics"].items()
    return RequestPerfMetrics(
        TimingMetrics(**{name: timedelta(seconds=s) for name, s in times if s is not None}),
        KvCacheMetrics(**parts["kv_cache_metrics"]),
        SpeculativeDecodingMetrics(**parts["speculative_decoding"]),
    )


# For each of the C++ module's outputs, the field of Result and how its value is made.
_FIELDS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "tokens": ("output_token_ids", lambda tokens: [tokens]),
    "queue_seconds": ("queue_seconds", float),
    "log_probs": ("log_probs", lambda values: [values]),
    "cum_log_prob": ("cum_log_probs", lambda value: [value]),
    "beam_score": ("beam_score", float),
    "context_logits": ("context_logits", lambda rows: rows),
    "generation_logits": ("generation_logits", lambda rows: rows[None]),
    "scored_tokens": ("top_log_probs", lambda packed: ScoredTokens(*packed)),
    "scored_prompt": ("prompt_log_probs", lambda packed: ScoredTokens(*packed)),
    "perf_metrics": ("request_perf_metrics", _perf_metrics),
}
