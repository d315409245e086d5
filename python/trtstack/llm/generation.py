"""Turns the executor's results for one request into text, and ends it at a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trtstack.executor import FinishReason, Request, Result, ScoredToken
from trtstack.llm.sampling_params import require_words
from trtstack.text import Detokenizer, StopMatcher, Tokenizer

_FINISH_REASONS: dict[FinishReason, Literal["stop", "length", "abort"]] = {
    FinishReason.END_ID: "stop",
    FinishReason.STOP_WORDS: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.TIMED_OUT: "abort",
    FinishReason.CANCELLED: "abort",
}


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """How a request's tokens become text. Most fields are those of `SamplingParams`."""

    stop: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    kept_special_tokens: Sequence[str] = ()  # shown all the same
    min_tokens: int = 0  # a stop string that ends within this many tokens is plain text

    def __post_init__(self) -> None:
        require_words("stop", self.stop)


@dataclass(slots=True)
class Update:
    """What is new in one sequence of a request."""

    request_id: int
    result: Result  # as the executor gave it, so it may run past a stop string
    token_ids: list[int]  # up to the stop string, and with the end id that ended the sequence
    text: str = ""
    finish_reason: Literal["stop", "length", "abort"] | None = None
    stop_string: str | None = None
    finished: bool = False  # the request's last update

    @property
    def scored_tokens(self) -> list[ScoredToken]:
        """One for each of `token_ids`, if the request asked for `top_log_probs`."""
        return (self.result.top_log_probs or [])[: len(self.token_ids)]


class Generation:
    """A request in progress. Without `options`, its updates have no text."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, options: TextOptions | None
    ) -> None:
        repeats_prompt = not (request.streaming or request.output_config.exclude_input_from_output)
        if options is not None and (repeats_prompt or request.return_all_generated_tokens):
            raise ValueError(
                "text needs each token once: set streaming or exclude_input_from_output, "
                "and not return_all_generated_tokens"
            )
        self._prompt = request.input_token_ids
        self._tokenizer = tokenizer if options is not None else None
        self._options = options or TextOptions()
        self._sequences: dict[int, _Sequence] = {}
        self._unfinished = request.sampling_config.num_return_sequences or 1

    def advance(self, request_id: int, result: Result) -> Update | None:
        """Returns what is new in one sequence, or None if a stop string has already ended it."""
        sequence = self._sequences.get(result.sequence_index)
        if sequence is None:
            sequence = _Sequence(self._new_detokenizer(), self._options)
            self._sequences[result.sequence_index] = sequence
        elif sequence.finished:
            return None
        update = Update(request_id, result, [])
        sequence.advance(update)
        if sequence.finished:
            self._unfinished -= 1
            update.finished = self._unfinished == 0
        return update

    def _new_detokenizer(self) -> Detokenizer | None:
        if self._tokenizer is None:
            return None
        return Detokenizer(
            self._tokenizer,
            list(map(int, self._prompt[-Detokenizer.PROMPT_TAIL :])),
            skip_special_tokens=self._options.skip_special_tokens,
            kept_special_tokens=self._options.kept_special_tokens,
        )


class _Sequence:
    def __init__(self, detokenizer: Detokenizer | None, options: TextOptions) -> None:
        self._detokenizer = detokenizer
        self._options = options
        self._stops = StopMatcher(options.stop, include_match=options.include_stop_str_in_output)
        self._length = 0
        self.finished = False

    def advance(self, update: Update) -> None:
        self._read(update.result.output_token_ids[0], update)
        if update.result.is_sequence_final and self._stops.match is None:
            self._end(update)
        if self._stops.match is not None:
            update.finish_reason, update.stop_string = "stop", self._stops.match
        self.finished = update.finish_reason is not None

    def _read(self, token_ids: list[int], update: Update) -> None:
        if self._detokenizer is None or not self._options.stop:
            update.token_ids += token_ids
            update.text += self._detokenizer.push(token_ids) if self._detokenizer else ""
            return
        # Token by token, to drop exactly those that the executor made after the stop string.
        for token_id in token_ids:
            self._length += 1
            update.token_ids.append(token_id)
            update.text += self._match(self._detokenizer.push([token_id]))
            if self._stops.match is not None:
                return

    def _end(self, update: Update) -> None:
        update.finish_reason = _FINISH_REASONS[update.result.finish_reasons[0]]
        if (end_token := update.result.end_token) is not None:
            if self._options.include_stop_str_in_output:
                self._read([end_token], update)
            else:
                update.token_ids.append(end_token)
        if self._detokenizer:
            update.text += self._match(self._detokenizer.flush()) + self._stops.flush()

    def _match(self, text: str) -> str:
        return self._stops.push(text, may_stop=self._length > self._options.min_tokens)
