"""/v1/completions."""

import bisect
from typing import Any

from trtstack.executor import ScoredTokens
from trtstack.frontend.choices import Choices, Piece
from trtstack.llm import LLM, PreparedRequest
from trtstack.serve.errors import ApiError
from trtstack.serve.models import ServedModel
from trtstack.serve.openai import preparation
from trtstack.serve.openai.logprobs import (
    Columns,
    completion_logprobs,
    scored_columns,
    unscored_columns,
)
from trtstack.serve.openai.protocol import CompletionRequest
from trtstack.serve.openai.reply import ChoicesReply
from trtstack.serve.transport.encoded import Encoded, to_json
from trtstack.text import Detokenizer, Tokenizer
from trtstack.text.token_places import Place, Placer, places_in_source

_DEFAULT_MAX_TOKENS = 16


class CompletionReply(ChoicesReply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, model: ServedModel, request: CompletionRequest) -> None:
        llm = model.llm
        self._tokenizer = llm.tokenizer
        # The executor always makes a token. Here it is dropped.
        self._prompt_only = preparation.asked_max_tokens(request) == 0
        if self._prompt_only and not request.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is set", param="max_tokens")
        add_special_tokens = request.add_special_tokens is not False
        prompts = preparation.prepare(
            llm,
            request,
            [_encoded(llm, prompt, add_special_tokens) for prompt in request.prompts],
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            lora_request=model.lora_request,
            logprobs=request.logprobs,
            prompt_logprobs=request.logprobs if request.echo else None,
        )
        super().__init__(request, prompts, model.name)
        echoed = prompts if request.echo else ()
        self._echoes = [_Echo(llm.tokenizer, prompt, add_special_tokens) for prompt in echoed]
        self._answers: dict[int, _ScoredAnswer] = {}

    def word(
        self, choices: Choices, index: int, piece: Piece, first: bool
    ) -> dict[str, Any] | None:
        if self._prompt_only:
            piece.texts, piece.token_ids, piece.scored_tokens = [], [], ScoredTokens()
            piece.finish_reason, piece.stop_reason = "length", None
        text = "".join(piece.texts)
        if not (first or text or self._is_due(piece)):
            return None
        prompt_index = index // choices.n
        echo = self._echoes[prompt_index] if first and self._echoes else None
        logprobs = None
        if self._scored:
            if first:
                prompt, start = self.prompts[prompt_index], echo.length if echo else 0
                self._answers[index] = _ScoredAnswer(self._tokenizer, prompt, start)
            echoed = echo.columns(choices.scored_prompts[prompt_index]) if echo else []
            logprobs = completion_logprobs([*echoed, self._answers[index].columns(piece, text)])
        if piece.finish_reason is not None:
            self._answers.pop(index, None)
        return {"text": echo.followed_by(text) if echo else text, "logprobs": logprobs}

    def usage(self, choices: Choices) -> dict[str, Any]:
        usage = super().usage(choices)
        if self._prompt_only:
            usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return usage


class _Echo:
    """A prompt as each of its choices repeats it. It is worded once."""

    def __init__(
        self, tokenizer: Tokenizer | None, prompt: PreparedRequest, add_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._add_special_tokens = add_special_tokens
        self._columns: list[Columns] = []
        text = prompt.prompt or ""
        if tokenizer is not None and prompt.prompt is None:
            detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
            text = detokenizer.push(prompt.token_ids) + detokenizer.flush()
        self.length = len(text)
        self._opening = to_json(text)[:-1]

    def followed_by(self, text: str) -> Encoded:
        return Encoded([self._opening, to_json(text)[1:]])

    def columns(self, scored: ScoredTokens) -> list[Columns]:
        if not self._columns:
            first, *rest = self._places()
            self._columns = [
                unscored_columns(self._tokenizer, self._prompt.token_ids[0], first),
                Columns(*map(list, scored_columns(self._tokenizer, scored, rest))),
            ]
        return self._columns

    def _places(self) -> list[Place]:
        tokenizer, text, token_ids = self._tokenizer, self._prompt.prompt, self._prompt.token_ids
        if tokenizer is None or text is None:
            return Placer(tokenizer, skip_special_tokens=False).place(token_ids)
        return places_in_source(
            tokenizer, text, token_ids, add_special_tokens=self._add_special_tokens
        )


class _ScoredAnswer:
    """One choice's generated tokens, whose text begins at `start`.

    No offset lies beyond the text. A token waits while the text before it could begin a stop
    string, and one that the stop string has cut off stands at the end.
    """

    def __init__(self, tokenizer: Tokenizer | None, prompt: PreparedRequest, start: int) -> None:
        self._tokenizer = tokenizer
        skip_special = prompt.params.skip_special_tokens
        self._placer = Placer(tokenizer, prompt.token_ids, start, skip_special_tokens=skip_special)
        self._shown = start
        self._scored = ScoredTokens()
        self._places: list[Place] = []

    def columns(self, piece: Piece, text: str) -> Columns:
        self._shown += len(text)
        self._scored += piece.scored_tokens
        self._places += self._placer.place(piece.token_ids)
        count = bisect.bisect_right(self._places, self._shown, key=lambda place: place.offset)
        places, self._places = self._places[:count], self._places[count:]
        if piece.finish_reason is not None:
            places += [Place(self._shown, place.text) for place in self._places]
        scored, self._scored = self._scored[: len(places)], self._scored[len(places) :]
        return scored_columns(self._tokenizer, scored, places)


def _encoded(llm: LLM, prompt: str | list[int], add_special_tokens: bool) -> dict[str, Any]:
    if not isinstance(prompt, str):
        return {"prompt": None, "prompt_token_ids": prompt}
    token_ids = preparation.encode(llm, prompt, add_special_tokens=add_special_tokens)
    return {"prompt": prompt, "prompt_token_ids": token_ids}
