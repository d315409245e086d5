"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from trtstack.executor import ScoredToken
from trtstack.llm import LLM, PreparedRequest
from trtstack.serve import preparation
from trtstack.serve.errors import ApiError
from trtstack.serve.logprobs import completion_logprobs
from trtstack.serve.protocol import CompletionRequest
from trtstack.serve.reply import Reply
from trtstack.serve.run import Piece, Run
from trtstack.serve.settings import MAX_SEQUENCES
from trtstack.text import Detokenizer, Tokenizer

_DEFAULT_MAX_TOKENS = 16


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, llm: LLM, model_name: str, request: CompletionRequest) -> None:
        self._tokenizer = llm.tokenizer
        self._echo = bool(request.echo)
        # The executor always makes a token. Here it is dropped.
        self._prompt_only = preparation.asked_max_tokens(request) == 0
        if self._prompt_only and not self._echo:
            raise ApiError("max_tokens must be at least 1, unless echo is set", param="max_tokens")
        prompts = preparation.prepare(
            llm,
            request,
            [{"prompt": text, "prompt_token_ids": ids} for text, ids in _prompts(llm, request)],
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            structured_outputs=preparation.structured_outputs(request),
            logprobs=request.logprobs,
            prompt_logprobs=request.logprobs if self._echo else None,
        )
        super().__init__(request, prompts, model_name)
        self._echoes = [self._prompt_text(prompt) if self._echo else "" for prompt in prompts]
        self._offsets: dict[int, _Offsets] = {}

    def word(self, run: Run, index: int, piece: Piece, first: bool) -> dict[str, Any] | None:
        if self._prompt_only:
            piece.texts, piece.token_ids, piece.scored_tokens = [], [], []
            piece.finish_reason, piece.stop_reason = "length", None
        text = "".join(piece.texts)
        if first:
            text = self._echoes[index // run.n] + text
        elif not text and not self._is_due(piece):
            return None
        logprobs = self._logprobs(run, index, piece, first) if self._scored else None
        return {"text": text, "logprobs": logprobs}

    def usage(self, run: Run) -> dict[str, Any]:
        usage = run.usage()
        if self._prompt_only:
            usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return usage

    def _prompt_text(self, prompt: PreparedRequest) -> str:
        if prompt.prompt is not None or self._tokenizer is None:
            return prompt.prompt or ""
        return self._tokenizer.decode(prompt.token_ids)

    def _logprobs(self, run: Run, index: int, piece: Piece, first: bool) -> dict[str, Any]:
        prompt, echo = self.prompts[index // run.n], self._echoes[index // run.n]
        tokens: list[ScoredToken | int] = []
        offsets: list[int] = []
        if first:
            skip_special = prompt.params.skip_special_tokens
            self._offsets[index] = _Offsets(
                self._tokenizer, prompt.token_ids, len(echo), skip_special
            )
            if self._echo:
                tokens = [prompt.token_ids[0], *run.scored_prompts.get(index // run.n, ())]
                offsets = _prompt_offsets(self._tokenizer, prompt.token_ids, echo)
        offsets += self._offsets[index].advance(piece.token_ids)
        return completion_logprobs(self._tokenizer, tokens + piece.scored_tokens, offsets)


class _Offsets:
    """Where each token's text begins."""

    def __init__(
        self, tokenizer: Tokenizer | None, behind: Sequence[int], start: int, skip_special: bool
    ) -> None:
        self._length = start
        self._detokenizer = None
        if tokenizer is not None:
            self._detokenizer = Detokenizer(tokenizer, behind, skip_special_tokens=skip_special)

    def advance(self, token_ids: Sequence[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._length)
            self._length += len(self._detokenizer.push([token_id])) if self._detokenizer else 0
        return offsets


def _prompt_offsets(tokenizer: Tokenizer | None, token_ids: list[int], text: str) -> list[int]:
    has_added_bos = tokenizer is not None and (
        token_ids[0] in tokenizer.special_ids
        and not text.startswith(tokenizer.decode(token_ids[:1]))
    )
    offsets = _Offsets(tokenizer, (), 0, skip_special=False)
    return [0] * has_added_bos + offsets.advance(token_ids[has_added_bos:])


def _prompts(llm: LLM, request: CompletionRequest) -> list[tuple[str | None, list[int]]]:
    given: Any = request.prompt
    batch = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    if (count := len(batch) * (request.n or 1)) > MAX_SEQUENCES:
        raise ApiError(
            f"n times the number of prompts is {count}, but the limit is {MAX_SEQUENCES}", param="n"
        )
    add_special_tokens = request.add_special_tokens is not False
    return [
        (prompt, preparation.encode(llm, prompt, add_special_tokens=add_special_tokens))
        if isinstance(prompt, str)
        else (None, prompt)
        for prompt in batch
    ]
