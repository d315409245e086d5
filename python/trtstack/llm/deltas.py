"""Gives one request's updates the shape of vLLM's outputs."""

from collections.abc import Iterable

from trtstack.executor import ScoredToken
from trtstack.llm.generation import Update
from trtstack.llm.outputs import CompletionOutput, Logprob, PositionLogprobs, RequestOutput
from trtstack.llm.requests import PreparedRequest
from trtstack.text import Tokenizer


class Deltas:
    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer | None) -> None:
        self._prepared = prepared
        self._tokenizer = tokenizer if prepared.text is not None else None
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None
        self._cumulative_logprobs: dict[int, float] = {}  # by sequence

    def of(self, update: Update) -> RequestOutput:
        prepared, result = self._prepared, update.result
        output = CompletionOutput(result.sequence_index, update.text, update.token_ids)
        if update.finish_reason is not None:
            output.finish_reason = update.finish_reason
            output.stop_reason = prepared.stop_reason(update)
        if prepared.params.logprobs is not None:
            self._score(update.scored_tokens, output)
        if result.prompt_log_probs is not None and self._prompt_logprobs is None:
            self._prompt_logprobs = [None, *self._logprobs(result.prompt_log_probs)]
        return RequestOutput(
            str(update.request_id),
            prepared.prompt,
            prepared.token_ids,
            self._prompt_logprobs,
            [output],
            update.finished,
            result.num_cached_tokens,
        )

    def _score(self, scored_tokens: list[ScoredToken], output: CompletionOutput) -> None:
        total = self._cumulative_logprobs.get(output.index, 0.0)
        for scored in scored_tokens:  # one by one: the sum must not depend on the grouping
            total += scored.log_prob
        output.cumulative_logprob = self._cumulative_logprobs[output.index] = total
        output.logprobs = self._logprobs(scored_tokens)

    def _logprobs(self, positions: list[ScoredToken]) -> list[PositionLogprobs]:
        def entry(token_id: int, log_prob: float, rank: int | None) -> Logprob:
            text = self._tokenizer.decode([token_id]) if self._tokenizer else None
            return Logprob(log_prob, rank, text)

        return [
            {token_id: entry(token_id, log_prob, None)}
            | {token: entry(token, value, rank) for rank, (token, value) in enumerate(top, 1)}
            for token_id, log_prob, top in positions
        ]


def join(deltas: Iterable[RequestOutput]) -> RequestOutput:
    """The whole output of a request, from the one or more deltas of its stream."""
    by_index: dict[int, list[CompletionOutput]] = {}
    for delta in deltas:
        for piece in delta.outputs:
            by_index.setdefault(piece.index, []).append(piece)
    delta.outputs = [_join_sequence(by_index[index]) for index in sorted(by_index)]
    return delta


def _join_sequence(pieces: list[CompletionOutput]) -> CompletionOutput:
    whole = pieces[-1]
    whole.text = "".join(piece.text for piece in pieces)
    whole.token_ids = [token_id for piece in pieces for token_id in piece.token_ids]
    if whole.logprobs is not None:
        whole.logprobs = [position for piece in pieces for position in piece.logprobs or ()]
    return whole
