"""Gives one request's updates the shape of vLLM's outputs."""

import functools
from collections.abc import Iterable, Sequence

from trtstack.executor import ScoredToken
from trtstack.llm.generation import Update
from trtstack.llm.outputs import CompletionOutput, Logprob, PositionLogprobs, RequestOutput
from trtstack.llm.requests import PreparedRequest
from trtstack.text import Detokenizer, Tokenizer


class Deltas:
    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer | None) -> None:
        self._prepared = prepared
        self._tokenizer = tokenizer if prepared.text is not None else None
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None
        self._scorers: dict[int, _Scorer] = {}  # by sequence

    def of(self, update: Update) -> RequestOutput:
        prepared, result = self._prepared, update.result
        output = CompletionOutput(result.sequence_index, update.text, update.token_ids)
        output.parts += update.parts
        if update.finish_reason is not None:
            output.finish_reason = update.finish_reason
            output.stop_reason = prepared.stop_reason(update)
        if prepared.params.logprobs is not None:
            if (scorer := self._scorers.get(output.index)) is None:
                skip_special = prepared.params.skip_special_tokens
                scorer = _Scorer(self._tokenizer, prepared.token_ids, skip_special)
                self._scorers[output.index] = scorer
            output.logprobs = scorer.score(update.scored_tokens)
            output.cumulative_logprob = scorer.total
        if self._prompt_logprobs is None and result.prompt_log_probs is not None:
            scorer = _Scorer(self._tokenizer, (), skip_special=True)
            scorer.decode(prepared.token_ids[0])
            self._prompt_logprobs = [None, *scorer.score(result.prompt_log_probs)]
        return RequestOutput(
            str(update.request_id),
            prepared.prompt,
            prepared.token_ids,
            self._prompt_logprobs,
            [output],
            update.finished,
            result.num_cached_tokens,
        )


class _Scorer:
    """A sequence's own tokens read as in its text; the others as in the middle of any text."""

    def __init__(self, tokenizer: Tokenizer | None, behind: Sequence[int], skip_special: bool):
        self.total = 0.0
        self._spell = functools.cache(functools.partial(_spelling, tokenizer))
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer, behind, skip_special_tokens=skip_special
        )

    def score(self, scored_tokens: Iterable[ScoredToken]) -> list[PositionLogprobs]:
        positions = []
        for token_id, log_prob, top in scored_tokens:
            self.total += log_prob  # one by one: the sum must not depend on the grouping
            position = {token_id: Logprob(log_prob, None, None)}
            for rank, (token, value) in enumerate(top, 1):
                position[token] = Logprob(value, rank, self._spell(token))
            position[token_id].decoded_token = self.decode(token_id)
            positions.append(position)
        return positions

    def decode(self, token_id: int) -> str | None:
        if self._detokenizer and self._detokenizer.shows(token_id):
            return self._detokenizer.push([token_id])
        return self._spell(token_id)


def _spelling(tokenizer: Tokenizer | None, token_id: int) -> str | None:
    return tokenizer.token_bytes(token_id).decode(errors="replace") if tokenizer else None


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
    whole.parts = [part for piece in pieces for part in piece.parts]
    whole.token_ids = [token_id for piece in pieces for token_id in piece.token_ids]
    if whole.logprobs is not None:
        whole.logprobs = [position for piece in pieces for position in piece.logprobs or ()]
    return whole
