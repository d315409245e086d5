"""Turns the executor's results for one request into text outputs."""

from collections.abc import Iterable
from typing import Literal

from trtstack.executor import FinishReason, Result, ScoredToken
from trtstack.llm.outputs import CompletionOutput, Logprob, PositionLogprobs, RequestOutput
from trtstack.llm.requests import PreparedRequest
from trtstack.text import Detokenizer, StopMatcher, Tokenizer

_FINISH_REASONS: dict[FinishReason, Literal["stop", "length", "abort"]] = {
    FinishReason.END_ID: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.CANCELLED: "abort",
}


class Generation:
    """A request in progress."""

    def __init__(self, prepared: PreparedRequest) -> None:
        self._prepared = prepared
        self._sequences: dict[int, _Sequence] = {}
        self._unfinished = prepared.params.n
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None

    def advance(self, request_id: int, result: Result) -> RequestOutput | None:
        """Returns what is new in one sequence, or None if a stop string has already ended it."""
        prepared, index = self._prepared, result.sequence_index
        sequence = self._sequences.get(index)
        if sequence is None:
            sequence = self._sequences[index] = _Sequence(prepared)
        elif sequence.finished:
            return None
        if result.prompt_log_probs is not None and self._prompt_logprobs is None:
            self._prompt_logprobs = [None, *_logprobs(result.prompt_log_probs, prepared.tokenizer)]
        output = sequence.advance(result)
        self._unfinished -= sequence.finished
        return RequestOutput(
            str(request_id),
            prepared.text,
            prepared.token_ids,
            self._prompt_logprobs,
            [output],
            self._unfinished == 0,
            result.num_cached_tokens,
        )


class _Sequence:
    def __init__(self, prepared: PreparedRequest) -> None:
        params = self._params = prepared.params
        self._tokenizer = prepared.tokenizer
        self._detokenizer = prepared.tokenizer and Detokenizer(
            prepared.tokenizer, prepared.token_ids, skip_special_tokens=params.skip_special_tokens
        )
        self._stops = StopMatcher(
            params.stop_strings, include_match=params.include_stop_str_in_output
        )
        self._length = 0
        self._cumulative_logprob = 0.0
        self.finished = False

    def advance(self, result: Result) -> CompletionOutput:
        output = CompletionOutput(result.sequence_index, "", [])
        self._read(result.output_token_ids[0], output)
        if result.is_sequence_final and self._stops.match is None:
            self._end(result, output)
        if self._stops.match is not None:
            output.finish_reason, output.stop_reason = "stop", self._stops.match
        if self._params.logprobs is not None:
            self._score((result.top_log_probs or [])[: len(output.token_ids)], output)
        self.finished = output.finish_reason is not None
        return output

    def _read(self, token_ids: list[int], output: CompletionOutput) -> None:
        if not self._params.stop:
            output.token_ids += token_ids
            output.text += self._detokenizer.push(token_ids) if self._detokenizer else ""
            return
        # Token by token, to drop exactly those that the executor made after the stop string.
        for token_id in token_ids:
            self._length += 1
            output.token_ids.append(token_id)
            if self._detokenizer:
                output.text += self._match(self._detokenizer.push([token_id]))
            if self._stops.match is not None:
                return

    def _end(self, result: Result, output: CompletionOutput) -> None:
        output.finish_reason = _FINISH_REASONS[result.finish_reasons[0]]
        if (end_token := result.end_token) is not None:
            stop_token_ids = self._params.stop_token_ids
            if stop_token_ids is not None and end_token in stop_token_ids:
                output.stop_reason = end_token
            if self._params.include_stop_str_in_output:
                self._read([end_token], output)
            else:
                output.token_ids.append(end_token)
        if self._detokenizer:
            output.text += self._match(self._detokenizer.flush()) + self._stops.flush()

    def _match(self, text: str) -> str:
        return self._stops.push(text, may_stop=self._length > self._params.min_tokens)

    def _score(self, scored_tokens: list[ScoredToken], output: CompletionOutput) -> None:
        for scored in scored_tokens:  # one by one: the sum must not depend on the grouping
            self._cumulative_logprob += scored.log_prob
        output.cumulative_logprob = self._cumulative_logprob
        output.logprobs = _logprobs(scored_tokens, self._tokenizer)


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


def _logprobs(positions: list[ScoredToken], tokenizer: Tokenizer | None) -> list[PositionLogprobs]:
    def entry(token_id: int, log_prob: float, rank: int | None) -> Logprob:
        return Logprob(log_prob, rank, tokenizer.decode([token_id]) if tokenizer else None)

    return [
        {scored.token_id: entry(scored.token_id, scored.log_prob, None)}
        | {token: entry(token, value, rank) for rank, (token, value) in enumerate(scored.top, 1)}
        for scored in positions
    ]
