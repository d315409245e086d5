"""The text API."""

import os
import queue
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from trtstack.conversation import ChatFormat, TextOptions
from trtstack.engine import Engine, EngineError
from trtstack.executor import (
    Executor,
    ExecutorConfig,
    IterationStats,
    KvTransfer,
    Request,
)
from trtstack.llm.batch import run_batch
from trtstack.llm.deltas import Deltas
from trtstack.llm.dispatcher import Dispatcher, Event, Job, Receiver
from trtstack.llm.engine_cache import find_or_build_engine
from trtstack.llm.generation import Update
from trtstack.llm.outputs import RequestError, RequestOutput, as_request_error
from trtstack.llm.requests import (
    PreparedRequest,
    Prompt,
    RequestFactory,
    as_batch,
)
from trtstack.llm.sampling_params import SamplingParams
from trtstack.text import Tokenizer

if TYPE_CHECKING:
    import asyncio

Message: TypeAlias = Mapping[str, Any]


class LLM:
    """Generates text. Any thread or event loop may call it; their requests share each step.

    `model` is an engine directory, or a hub name or checkpoint folder to build one from. `target`,
    `qformat`, `dtype`, `revision`, `tensor_parallel_size` and `tokenizer` are that build's.
    `chat_template`, the two parsers and `trust_special_tokens` are those of `ChatFormat`. Other
    keywords are fields of `trtstack.executor.ExecutorConfig`, such as `max_batch_size`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        target: str | None = None,
        qformat: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
        tensor_parallel_size: int | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        generation_config: str = "auto",
        chat_template: str | None = None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        trust_special_tokens: bool = False,
        **executor_options: Any,
    ) -> None:
        if generation_config not in ("auto", "vllm"):
            raise ValueError(f"generation_config is 'auto' or 'vllm', not {generation_config!r}")
        config = ExecutorConfig(**executor_options)
        self.engine = Engine.open(
            find_or_build_engine(
                model,
                target=target,
                qformat=qformat,
                dtype=dtype,
                revision=revision,
                tp_size=tensor_parallel_size,
                tokenizer=None if tokenizer is None else os.fspath(tokenizer),
            )
        )
        self._sampling = self.engine.sampling_defaults if generation_config == "auto" else {}
        self.tokenizer = Tokenizer(self.engine) if "tokenizer.json" in self.engine.files else None
        self._chat_format = self.tokenizer and ChatFormat(
            self.tokenizer,
            chat_template=chat_template,
            tool_call_parser=tool_call_parser,
            reasoning_parser=reasoning_parser,
            trust_special_tokens=trust_special_tokens,
        )
        executor = Executor(self.engine.path, executor_config=config)
        if Engine.open(self.engine.path).config != self.engine.config:
            executor.shutdown(cancel=True)  # or the old tokenizer would meet the new weights
            raise EngineError(f"{self.engine.path} was rebuilt while it was opening: open it again")
        self.limits = executor.limits
        self._factory = RequestFactory(self.tokenizer, self.engine.eos_token_ids, self.limits)
        self._dispatcher: Dispatcher | None = Dispatcher(executor, self.tokenizer)
        self._finalizer = weakref.finalize(self, self._dispatcher.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends running requests with the reason "abort", and frees the engine's memory."""
        self._dispatcher = None
        self._finalizer()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        priority: int | Sequence[int] = 0,
        cache_salt: str | None = None,
        kv_transfer: KvTransfer = KvTransfer.LOCAL,
    ) -> list[RequestOutput]:
        """Returns one output for each prompt, in order. A lower `priority` runs sooner.

        If a prompt is refused or fails, the others are cancelled and a RequestError names it.
        """
        batch = as_batch(prompts)
        all_params = _one_each("sampling_params", sampling_params, len(batch))
        priorities = _one_each("priority", priority, len(batch))
        requests = []
        for index, (prompt, params, rank) in enumerate(
            zip(batch, all_params, priorities, strict=True)
        ):
            with as_request_error(f"prompt {index}: "):
                prepared = self.prepare(
                    prompt, params, priority=rank, cache_salt=cache_salt, kv_transfer=kv_transfer
                )
            prepared.request.streaming = prepared.needs_each_token
            requests.append(prepared)
        return run_batch(self._open_dispatcher(), requests)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        priority: int | Sequence[int] = 0,
        cache_salt: str | None = None,
        kv_transfer: KvTransfer = KvTransfer.LOCAL,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or several. Other keywords go to `chat_prompt`."""
        several = (
            isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        )
        conversations: Sequence[Any] = messages if several else [messages]
        prompts = []
        for index, conversation in enumerate(conversations):
            with as_request_error(f"conversation {index}: "):
                prompts.append(self.chat_prompt(conversation, **template_options))
        return self.generate(
            prompts,
            sampling_params,
            priority=priority,
            cache_salt=cache_salt,
            kv_transfer=kv_transfer,
        )

    def chat_prompt(self, messages: Sequence[Message], **options: Any) -> dict[str, Any]:
        """The prompt for any of the other methods. Keywords are those of `ChatFormat.prompt`."""
        prompt = self.chat_format.prompt(messages, max_tokens=self.limits.max_seq_len, **options)
        fields = {"prompt": prompt.text, "prompt_token_ids": prompt.token_ids}
        return fields if prompt.turn is None else {**fields, "turn": prompt.turn}

    @property
    def chat_format(self) -> ChatFormat:
        return self._chat_format or ChatFormat(self._factory.require_tokenizer("conversations"))

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        kv_transfer: KvTransfer = KvTransfer.LOCAL,
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new in one sequence. Closing or dropping it cancels the request."""
        prepared = self.prepare(
            prompt,
            sampling_params,
            priority=priority,
            cache_salt=cache_salt,
            kv_transfer=kv_transfer,
        )
        deltas = Deltas(prepared, self.tokenizer)
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        job = self._open_dispatcher().job(prepared.request, prepared.text, events.put)
        with self._open_dispatcher().running([job]):
            while True:
                job.check_can_wait()
                yield (delta := deltas.of(_unwrap(events.get())))
                if delta.finished:
                    return

    async def generate_async(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        kv_transfer: KvTransfer = KvTransfer.LOCAL,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`stream` for `async for`. Cancelling the task cancels the request."""
        import asyncio  # here: it is slow to import, and a caller of this method has it already

        prepared = self.prepare(
            prompt,
            sampling_params,
            priority=priority,
            cache_salt=cache_salt,
            kv_transfer=kv_transfer,
        )
        deltas = Deltas(prepared, self.tokenizer)
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        job = self._open_dispatcher().job(prepared.request, prepared.text, events.put_nowait, loop)
        with self._open_dispatcher().running([job]):
            while True:
                job.check_can_wait(loop=asyncio.get_running_loop())
                yield (delta := deltas.of(_unwrap(await events.get())))
                if delta.finished:
                    return

    def prepare(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        kv_transfer: KvTransfer = KvTransfer.LOCAL,
    ) -> PreparedRequest:
        """Tokenizes and checks a prompt, and makes the streaming request that `submit` takes."""
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        with as_request_error():
            return self._factory.prepare(prompt, params, priority, cache_salt, kv_transfer)

    def submit(
        self,
        request: Request,
        receive: Receiver,
        *,
        text: TextOptions | None = None,
        loop: "asyncio.AbstractEventLoop | None" = None,
    ) -> Job:
        """For front ends: starts an executor request as it is. The result's `cancel()` ends it.

        `receive` gets each `Update`, until a `finished` one or a `RequestError`. It runs in `loop`,
        or else on the thread that serves every request, where it must not block. With `text`, the
        updates have text, and stop strings end the request.
        """
        with as_request_error():
            if text is not None:
                self._factory.require_tokenizer("text outputs")
            job = self._open_dispatcher().job(request, text, receive, loop)
            self._open_dispatcher().start([job])
        return job

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own, from its generation_config.json. They apply where none are given."""
        return SamplingParams(**self._sampling)

    def failure(self) -> str | None:
        """Why the engine cannot serve, or None if it can. For health checks."""
        dispatcher = self._dispatcher
        if dispatcher is None:
            return "this LLM is closed"
        if not dispatcher.executor.can_enqueue_requests():
            return dispatcher.executor.failure() or "the executor has stopped"
        return dispatcher.executor.failure()

    def get_stats(self) -> list[IterationStats]:
        """Takes the executor's statistics for the steps since the previous call."""
        return self._open_dispatcher().executor.get_latest_iteration_stats()

    def _open_dispatcher(self) -> Dispatcher:
        dispatcher = self._dispatcher
        if dispatcher is None:
            raise RuntimeError("this LLM is closed")
        return dispatcher


def _one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} prompts")
    return given


def _unwrap(event: Event) -> Update:
    if isinstance(event, RequestError):
        raise event
    return event
