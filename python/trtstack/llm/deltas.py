"""Gives one request's updates the shape of vLLM's outputs."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from trtstack.executor import ScoredToken
from trtstack.llm.generation import Update
from trtstack.llm.outputs import (
    CompletionOutput,
    Logprob,
    PositionLogprobs,
    RequestOutput,
    as_tensor,
)
from trtstack.llm.requests import PreparedRequest
from trtstack.text import Detokenizer, Tokenizer


class Deltas:
    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer | None) -> None:
        self._prepared = prepared
        self._tokenizer = tokenizer if prepared.text is not None else None
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None
        self._scorers: dict[int, _Scorer] = {}  # by sequence
        self._context_logits: Any = None
        self._begun: set[int] = set()  # the sequences that have repeated the prompt

    def whole(self, updates: Iterable[Update]) -> RequestOutput:
        outputs = empty_outputs(self._prepared)
        whole = RequestOutput(
            "", self._prepared.prompt, self._prepared.token_ids, None, outputs, False, 0
        )
        for update in updates:
            extend(whole, self.of(update))
        for output in outputs:
            output.earlier = (0, 0, 0)
        return whole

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
        elif result.cum_log_probs is not None:  # a beam's
            output.cumulative_logprob = result.cum_log_probs[0]
        if self._prompt_logprobs is None and result.prompt_log_probs is not None:
            scorer = _Scorer(self._tokenizer, (), skip_special=True)
            scorer.decode(prepared.token_ids[0])
            self._prompt_logprobs = [None, *scorer.score(result.prompt_log_probs)]
        output.prompt_logprobs = self._prompt_logprobs
        output.request_perf_metrics = result.request_perf_metrics
        if result.generation_logits is not None:
            output.logit_pieces.append(result.generation_logits[0, : len(output.token_ids)])
        if self._context_logits is None and result.context_logits is not None:
            self._context_logits = as_tensor([result.context_logits])
        if not prepared.params.exclude_input_from_output and output.index not in self._begun:
            self._begun.add(output.index)
            output.token_ids = prepared.token_ids + output.token_ids
            if self._tokenizer is not None:
                skip_special = prepared.params.skip_special_tokens
                reader = Detokenizer(self._tokenizer, (), skip_special_tokens=skip_special)
                output.text = reader.push(prepared.token_ids) + output.text
        return RequestOutput(
            str(update.request_id),
            prepared.prompt,
            prepared.token_ids,
            self._prompt_logprobs,
            [output],
            update.finished,
            result.num_cached_tokens,
            self._context_logits,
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


def empty_outputs(prepared: PreparedRequest) -> list[CompletionOutput]:
    return [CompletionOutput(index, "", []) for index in range(prepared.params.n)]


def extend(whole: RequestOutput, delta: RequestOutput) -> None:
    """Adds a delta to the output so far."""
    for output in whole.outputs:
        output.earlier = len(output.text), len(output.token_ids), len(output.logprobs or ())
    [piece] = delta.outputs
    output = whole.outputs[piece.index]
    output.text += piece.text
    output.token_ids += piece.token_ids
    output.parts += piece.parts
    if piece.logprobs is not None:
        output.logprobs = output.logprobs or []
        output.logprobs += piece.logprobs
    output.logit_pieces += piece.logit_pieces
    output.cumulative_logprob = piece.cumulative_logprob
    output.finish_reason, output.stop_reason = piece.finish_reason, piece.stop_reason
    output.request_perf_metrics = piece.request_perf_metrics
    output.prompt_logprobs = whole.prompt_logprobs = delta.prompt_logprobs
    whole.context_logits, whole.num_cached_tokens = delta.context_logits, delta.num_cached_tokens
    whole.request_id, whole.finished = delta.request_id, delta.finished
