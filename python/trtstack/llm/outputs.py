"""What `LLM` gives back."""

import contextlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from trtstack.conversation import Kind, Part, ToolCall
from trtstack.executor import RequestPerfMetrics


class RequestError(ValueError):
    """One request was refused, or failed. The `LLM` goes on serving others."""

    def __init__(self, message: str, *, refused: bool = True) -> None:
        super().__init__(message)
        self.refused = refused  # False: the request was sound, and the engine failed on it


@contextlib.contextmanager
def as_request_error(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        refused = not isinstance(error, RequestError) or error.refused
        raise RequestError(f"{prefix}{error}", refused=refused) from None


def as_tensor(pieces: list[Any]) -> Any:
    """Joins arrays. Programs that ask for logits expect PyTorch's; without it, they get NumPy's."""
    import numpy as np

    library = importlib.import_module("torch") if importlib.util.find_spec("torch") else np
    return library.asarray(np.concatenate(pieces))


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # 1 for the likeliest token; None for one outside the requested top
    decoded_token: str | None  # None without a tokenizer


# One position's token, then its likeliest alternatives, by token id.
PositionLogprobs: TypeAlias = dict[int, Logprob]


@dataclass(slots=True)
class CompletionOutput:
    """One sequence. In a stream, `text`, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str
    token_ids: list[int]  # includes the token that ended the sequence
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: Literal["stop", "length", "abort"] | None = None
    stop_reason: int | str | None = None  # the stop token id or stop string; None for EOS
    parts: list[Part] = field(default_factory=list, repr=False, compare=False)

    # TensorRT-LLM's
    prompt_logprobs: list[PositionLogprobs | None] | None = field(default=None, repr=False)
    logit_pieces: list[Any] = field(default_factory=list, repr=False, compare=False)
    _logits: Any = field(default=None, init=False, repr=False, compare=False)  # those, joined
    request_perf_metrics: RequestPerfMetrics | None = field(default=None, repr=False, compare=False)
    # The lengths of `text`, `token_ids` and `logprobs` before the latest step of a future.
    earlier: tuple[int, int, int] = field(default=(0, 0, 0), init=False, repr=False, compare=False)

    @property
    def generation_logits(self) -> Any:
        """[tokens, vocabulary], if they were asked for."""
        if sum(map(len, self.logit_pieces)) > (0 if self._logits is None else len(self._logits)):
            self._logits = as_tensor(self.logit_pieces)
        return self._logits

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def text_diff(self) -> str:
        return self.text[self.earlier[0] :]

    @property
    def token_ids_diff(self) -> list[int]:
        return self.token_ids[self.earlier[1] :]

    @property
    def logprobs_diff(self) -> list[PositionLogprobs]:
        return (self.logprobs or [])[self.earlier[2] :]

    @property
    def content(self) -> str:
        """A chat's `text`, without its reasoning and its calls."""
        return self._joined(Kind.TEXT) if self.parts else self.text

    @property
    def reasoning(self) -> str:
        return self._joined(Kind.REASONING)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part.call for part in self.parts if part.call]

    def _joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind is kind)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None when the prompt was token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    context_logits: Any = field(default=None, repr=False, compare=False)  # [prompt, vocabulary]


class OnlyOutput(list[RequestOutput]):
    """For one prompt, vLLM returns a list and TensorRT-LLM its item. This serves as either."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self:
            raise AttributeError(name)
        return getattr(self[0], name)
