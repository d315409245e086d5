"""What the executor gives back. Lists marked "per beam" always hold one entry."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from trtstack._executor import ErrorKind, FinishReason
from trtstack.executor.scored_tokens import ScoredTokens

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from trtstack._executor import _Response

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


def response_from_native(native: _Response) -> Response:
    # This runs for every streamed token, hence the positional arguments.
    request_id, client_id, error, is_final, tokens, reason = native[:6]
    if error is not None:
        return Response(request_id, error[0], client_id, error[1])
    result = Result(is_final, [tokens], [_FINISH_REASONS[reason]], *native[6:11])
    if optional_outputs := native[11]:
        _add_optional_outputs(result, optional_outputs)
    return Response(request_id, result, client_id)


def _add_optional_outputs(result: Result, outputs: dict[str, Any]) -> None:
    result.context_logits = outputs.get("context_logits")
    if "generation_logits" in outputs:
        result.generation_logits = outputs["generation_logits"][None]
    if "log_probs" in outputs:
        result.log_probs = [outputs["log_probs"]]
    if "cum_log_prob" in outputs:
        result.cum_log_probs = [outputs["cum_log_prob"]]
    if "scored_tokens" in outputs:
        result.top_log_probs = ScoredTokens(*outputs["scored_tokens"])
    if "scored_prompt" in outputs:
        result.prompt_log_probs = ScoredTokens(*outputs["scored_prompt"])
    if "perf_metrics" in outputs:
        result.request_perf_metrics = _perf_metrics(**outputs["perf_metrics"])


def _perf_metrics(
    timing_metrics: dict[str, float | None],
    kv_cache_metrics: dict[str, int],
    speculative_decoding: dict[str, int],
) -> RequestPerfMetrics:
    times = {
        name: timedelta(seconds=seconds)
        for name, seconds in timing_metrics.items()
        if seconds is not None
    }
    return RequestPerfMetrics(
        TimingMetrics(**times),
        KvCacheMetrics(**kv_cache_metrics),
        SpeculativeDecodingMetrics(**speculative_decoding),
    )
