"""Turns the executor's results for one request into text, and ends it at a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trtstack.conversation import OutputReader, Part, TextOptions
from trtstack.executor import FinishReason, Request, Result
from trtstack.executor.scored_tokens import ScoredTokens
from trtstack.text import Detokenizer, Tokenizer

_FINISH_REASONS: dict[FinishReason, Literal["stop", "length", "abort"]] = {
    FinishReason.END_ID: "stop",
    FinishReason.STOP_WORDS: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.TIMED_OUT: "abort",
    FinishReason.CANCELLED: "abort",
}


@dataclass(slots=True)
class Update:
    """What is new in one sequence of a request."""

    request_id: int
    result: Result  # as the executor gave it, so it may run past a stop string
    token_ids: list[int]  # up to the stop string, and with the end id that ended the sequence
    text: str = ""
    parts: Sequence[Part] = ()  # `text`, parsed; none without a turn in the options
    finish_reason: Literal["stop", "length", "abort"] | None = None
    stop_string: str | None = None
    finished: bool = False  # the request's last update

    @property
    def scored_tokens(self) -> ScoredTokens:
        """One for each of `token_ids`, if the request asked for `top_log_probs`."""
        return (self.result.top_log_probs or ScoredTokens())[: len(self.token_ids)]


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
        self._readers: dict[int, OutputReader] = {}  # by sequence
        self._ended: set[int] = set()
        sampling = request.sampling_config
        self._count = sampling.num_return_sequences or sampling.beam_width

    def advance(self, request_id: int, result: Result) -> Update | None:
        """Returns what is new in one sequence, or None if a stop string has already ended it."""
        if (index := result.sequence_index) in self._ended:
            return None
        if index not in self._readers and self._tokenizer is not None:
            prompt = list(map(int, self._prompt[-Detokenizer.PROMPT_TAIL :]))
            self._readers[index] = OutputReader(self._tokenizer, prompt, self._options)
        reader, update = self._readers.get(index), Update(request_id, result, [])
        _read(reader, result.output_token_ids[0], update)
        if result.is_sequence_final and not (reader and reader.stop_string):
            self._end(reader, update)
        if reader is not None:
            update.parts = reader.take_parts()
            if reader.stop_string is not None:
                update.finish_reason, update.stop_string = "stop", reader.stop_string
        if update.finish_reason is not None:
            self._ended.add(index)
            update.finished = len(self._ended) == self._count
        return update

    def _end(self, reader: OutputReader | None, update: Update) -> None:
        update.finish_reason = _FINISH_REASONS[update.result.finish_reasons[0]]
        if (end_token := update.result.end_token) is not None:
            _read(reader if self._options.include_stop_str_in_output else None, [end_token], update)
        if reader and not reader.stop_string:
            update.text += reader.finish(cut=update.finish_reason != "stop")


def _read(reader: OutputReader | None, token_ids: list[int], update: Update) -> None:
    text, count = reader.read(token_ids) if reader else ("", len(token_ids))
    update.text += text
    update.token_ids += token_ids[:count]  # the executor may have run past a stop string
