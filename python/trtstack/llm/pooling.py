"""Embeddings and scores: what `LLM` does with an engine that pools."""

import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trtstack.engine import Engine
from trtstack.executor import ExecutorConfig
from trtstack.executor.pooler import PooledText, Pooler
from trtstack.llm.outputs import RequestError
from trtstack.llm.pooled_texts import Limit, PlainTexts, TemplatedTexts
from trtstack.support.progress import show_progress
from trtstack.text import Tokenizer, TooManyTokens

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_HOW_TO_CUT = ": shorten it, or have it cut with truncate_prompt_tokens=-1"
_TEXTS_PER_REPORT = 256
_SMALLEST_NORM = 1e-12  # as in PyTorch


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput
    prompt_token_ids: Sequence[int]


@dataclass(frozen=True)
class ScoringRequestOutput:
    outputs: ScoringOutput
    prompt_token_ids: Sequence[int]


@dataclass(frozen=True)
class PoolingOptions:
    truncate_prompt_tokens: int | None = None  # keeps the first so many; -1: all that fit
    dimensions: int | None = None
    prompt_name: str | None = None  # of one of the checkpoint's prompts
    prompt: str | None = None  # in its place


@dataclass(frozen=True)
class _Settings:
    """config.json's `pooling`."""

    task: str
    mode: str
    normalize: bool
    activation: str
    prompts: dict[str, str]
    default_prompt_name: str | None
    include_prompt: bool
    lower_case: bool
    dimensions: int | None
    chat: dict[str, Any] | None


class PoolingModel:
    """For front ends: `prepare` the texts, `submit` them, and `finish` the result. Thread-safe."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None, config: ExecutorConfig) -> None:
        try:
            self._settings = settings = _Settings(**engine.config["pooling"])
        except TypeError as error:
            raise engine.damaged(
                f"pooling in config.json is not of this release: {error}"
            ) from None
        if (settings.mode, settings.activation) not in {
            (mode, activation)
            for mode in ("cls", "mean", "max", "lasttoken")
            for activation in ("identity", "sigmoid")
        }:
            raise engine.damaged("pooling in config.json has an unknown mode or activation")
        self._tokenizer = tokenizer
        self._texts: PlainTexts | TemplatedTexts | None = None
        if tokenizer is not None and settings.chat is not None:
            self._texts = TemplatedTexts(tokenizer, settings.lower_case, settings.chat)
        elif tokenizer is not None:
            self._texts = PlainTexts(tokenizer, settings.lower_case)
        self.pooler = Pooler(engine, config)

    def prepare(self, inputs: Sequence[Any], options: PoolingOptions) -> Iterator[PooledText]:
        """Each is a text or token ids to embed, or a tuple of a query and a document to score.

        Raises ValueError with the index of one that is refused.
        """
        limit, prompt = self._limit(options), self._prompt(options)
        self._dimensions(options)
        texts = [(each,) if isinstance(each, str) else each for each in inputs if _is_text(each)]
        if texts and self._texts is None:
            raise ValueError("texts need a tokenizer, and this engine takes token ids only")
        if len(texts) < len(inputs) and (options.prompt or options.prompt_name):
            raise ValueError("a prompt or an instruction goes with texts, not with token ids")
        encoded = self._texts.encode(texts, prompt, limit) if self._texts else iter(())
        skips_prompt = prompt and not self._settings.include_prompt
        skipped = self._texts.prompt_length(prompt) if self._texts and skips_prompt else 0
        for index, each in enumerate(inputs):
            try:
                ids, second = next(encoded) if _is_text(each) else (self._ids(each, limit), None)
                if len(ids) <= (first := skipped if _is_text(each) else 0):
                    raise ValueError("it has no tokens")
            except ValueError as error:
                advice = _HOW_TO_CUT if isinstance(error, TooManyTokens) and not limit.cuts else ""
                error.args = (f"input {index}: {error}{advice}",)
                raise
            is_last = self._settings.mode == "lasttoken"
            yield PooledText(ids, len(ids) - 1 if is_last else first, second)

    def submit(self, texts: Sequence[PooledText]) -> Future[bytes]:
        return self.pooler.submit(texts)

    def finish(self, result: bytes, options: PoolingOptions) -> "NDArray[np.float32]":
        """[inputs, dimensions], or [inputs, 1] for scores."""
        import numpy as np

        rows = np.frombuffer(result, np.float32).reshape(-1, self.pooler.width)
        if len(faulty := np.flatnonzero(~np.isfinite(rows).all(axis=1))):
            reason = "the model's output is not finite: if it overflows float16, use bfloat16"
            raise RequestError(f"input {faulty[0]}: {reason}", refused=False)
        values = rows[:, : self._dimensions(options)].astype(np.float64)
        if self._settings.normalize:
            values /= np.maximum(np.sqrt((values * values).sum(1, keepdims=True)), _SMALLEST_NORM)
        if self._settings.activation == "sigmoid":
            values = np.exp(-np.logaddexp(0, -values))
        return values.astype(np.float32)

    def run(
        self, inputs: Sequence[Any], options: PoolingOptions, shows_progress: bool
    ) -> Iterable[tuple[list[float], Sequence[int]]]:
        """Waits for each input's numbers. They come with its token ids."""
        try:
            texts = list(self.prepare(inputs, options))
        except ValueError as error:
            raise RequestError(str(error)) from None
        results = []
        with show_progress() if shows_progress else nullcontext(lambda *_: None) as report:
            step = _TEXTS_PER_REPORT if shows_progress else max(len(texts), 1)
            for start in range(0, len(texts), step):
                results.append(_result_of(self.submit(texts[start : start + step])))
                report("Pooling", min(start + step, len(texts)), len(texts))
        rows = self.finish(b"".join(results), options).tolist()
        return zip(rows, (text.token_ids for text in texts), strict=True)

    def _limit(self, options: PoolingOptions) -> Limit:
        most, asked = self.pooler.limits.max_seq_len, options.truncate_prompt_tokens
        if asked is None or asked == -1:
            return Limit(most, cuts=asked is not None)
        if type(asked) is not int or not 1 <= asked <= most:
            raise ValueError(
                f"truncate_prompt_tokens must be -1 or from 1 to {most}, not {asked!r}"
            )
        return Limit(asked, cuts=True)

    def _prompt(self, options: PoolingOptions) -> str:
        prompts, name = self._settings.prompts, options.prompt_name
        if options.prompt is not None:
            if name is not None or not isinstance(options.prompt, str):
                raise ValueError("give a prompt's text or its prompt_name, not both")
            most = self.pooler.limits.max_seq_len  # it is tokenized with each input, and never cut
            if (
                self._tokenizer
                and len(self._tokenizer.encode(options.prompt, max_tokens=most)) > most
            ):
                raise TooManyTokens("more in its instruction alone", most)
            return options.prompt
        if name is not None and name not in list(prompts):
            raise ValueError(f"prompt_name is {reprlib.repr(name)}, but the model has {[*prompts]}")
        return prompts.get(name or self._settings.default_prompt_name or "", "")

    def _dimensions(self, options: PoolingOptions) -> int:
        width, asked = self.pooler.width, options.dimensions
        if asked is not None and (type(asked) is not int or not 1 <= asked <= width):
            raise ValueError(f"dimensions must be from 1 to {width}, not {asked!r}")
        return asked or self._settings.dimensions or width

    def _ids(self, given: Any, limit: Limit) -> list[int]:
        try:
            ids = list(map(operator.index, given))
        except TypeError:
            raise ValueError(f"it is neither text nor token ids: {reprlib.repr(given)}") from None
        size = self.pooler.limits.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise ValueError(f"it has a token id outside the vocabulary of {size} tokens")
        if len(ids) > limit.tokens and not limit.cuts:
            raise TooManyTokens(f"{len(ids)} tokens", limit.tokens)
        return ids[: limit.tokens]


def _result_of(future: Future[bytes]) -> bytes:
    try:
        return future.result()
    except RuntimeError as error:
        raise RequestError(str(error), refused=False) from None
    finally:
        future.cancel()  # after Ctrl-C


def _is_text(given: Any) -> bool:
    is_pair = type(given) is tuple and [isinstance(part, str) for part in given] == [True, True]
    return is_pair or isinstance(given, str)


def plain_prompt(prompt: Any) -> Any:
    """vLLM's dicts stand for their text or their token ids."""
    if isinstance(prompt, Mapping) and list(prompt) in (["prompt"], ["prompt_token_ids"]):
        [prompt] = prompt.values()
    if isinstance(prompt, bytes | Mapping) or (_is_text(prompt) and not isinstance(prompt, str)):
        raise RequestError(f"a prompt is text or token ids, not {reprlib.repr(prompt)}")
    return prompt


def pairs_of(queries: Any, documents: Any) -> list[tuple[str, str]]:
    """One query goes with every document. Otherwise each has its own."""
    firsts, seconds = (
        list(each) if isinstance(each, Iterable) and not isinstance(each, str) else [each]
        for each in (queries, documents)
    )
    if not all(isinstance(text, str) for text in (*firsts, *seconds)):
        raise RequestError("queries and documents must be texts")
    if len(firsts) not in (1, len(seconds)):
        raise RequestError(f"there are {len(firsts)} queries for {len(seconds)} documents")
    return list(zip(firsts * len(seconds) if len(firsts) == 1 else firsts, seconds, strict=True))
