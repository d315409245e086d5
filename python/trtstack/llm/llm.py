"""The text API."""

import functools
import math
import os
import queue
import random
import weakref
from collections.abc import AsyncIterator, Generator, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from trtstack.compat.request_options import SAMPLING_OPTIONS, check_neutral
from trtstack.conversation import ChatFormat, TextOptions
from trtstack.engine import Engine, EngineError, is_engine
from trtstack.engine.hashes import verify_hashes
from trtstack.executor import (
    Executor,
    ExecutorConfig,
    GuidedDecodingConfig,
    IterationStats,
    KvTransfer,
    Request,
)
from trtstack.executor.finalizers import finalize
from trtstack.images import ImageFormat
from trtstack.llm.batch import run_batch
from trtstack.llm.cached_engines import hold
from trtstack.llm.deltas import Deltas
from trtstack.llm.dispatcher import Dispatcher, Event, Job, Receiver
from trtstack.llm.engine_cache import find_or_build_engine
from trtstack.llm.future import RequestFuture
from trtstack.llm.lora_request import LoRARequest
from trtstack.llm.options import sort_options
from trtstack.llm.outputs import OnlyOutput, RequestError, RequestOutput, as_request_error
from trtstack.llm.pooling import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingModel,
    PoolingOptions,
    ScoringOutput,
    ScoringRequestOutput,
    pairs_of,
    plain_prompt,
)
from trtstack.llm.requests import PreparedRequest, Prompt, RequestFactory, as_batch
from trtstack.llm.sampling_params import SamplingParams
from trtstack.llm.tokenizer import LlmTokenizer, open_tokenizer
from trtstack.support.progress import show_notice, show_progress

if TYPE_CHECKING:
    import asyncio

Message: TypeAlias = Mapping[str, Any]


class LLM:
    """Generates, embeds or scores. Any thread or event loop may call it; they share each step.

    `model` is an engine directory, or a hub name or checkpoint folder to build one from. `options`
    are the build's (`target`, `qformat`, `dtype`, `kv_cache_dtype`, `revision`,
    `tensor_parallel_size`), those of `ChatFormat`, or fields of `trtstack.executor.ExecutorConfig`,
    under our names, vLLM's or TensorRT-LLM's. `seed` seeds the requests that have none.
    """

    _streams_by_default: ClassVar[bool | None] = None

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: Any = None,
        *,
        generation_config: str = "auto",
        skip_tokenizer_init: bool = False,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if generation_config not in ("auto", "vllm"):
            raise ValueError(f"generation_config is 'auto' or 'vllm', not {generation_config!r}")
        self._options = sort_options(options)
        config, build = self._options.executor, self._options.build
        if isinstance(tokenizer, str | os.PathLike) and not is_engine(Path(model).expanduser()):
            build["tokenizer"], tokenizer = os.fspath(tokenizer), None
        self.engine = Engine.open(find_or_build_engine(model, **build))
        self._releases = [hold(self, self.engine.path)]
        if (drafts := config.speculative_config) and drafts.draft_engine is not None:
            target = None if is_engine(drafts.draft_engine) else self.engine.target
            drafts.draft_engine = find_or_build_engine(drafts.draft_engine, target=target)
            self._releases.append(hold(self, drafts.draft_engine))
        self._sampling = self.engine.sampling_defaults if generation_config == "auto" else {}
        self.tokenizer = None if skip_tokenizer_init else open_tokenizer(self.engine, tokenizer)
        self.image_format = ImageFormat(self.engine) if "images" in self.engine.config else None
        self._chat_format = None
        if self.tokenizer is not None:
            self._chat_format = ChatFormat(
                self.tokenizer, images=self.image_format, **self._options.chat
            )
            if tokenizer is not None and config.guided_decoding_config is None:
                definition = self.tokenizer.backend.to_str()
                config.guided_decoding_config = GuidedDecodingConfig(tokenizer_str=definition)
        self._unstarted = weakref.WeakValueDictionary[int, RequestFuture]()
        self._dispatcher: Dispatcher | None = None
        self.pooling: PoolingModel | None = None  # for front ends, if the engine embeds or scores
        if self.engine.task != "generate":
            self._open_pooling(config)
            return
        executor = Executor(self.engine.path, executor_config=config)
        if Engine.open(self.engine.path).config != self.engine.config:
            executor.shutdown(cancel=True)  # or the old tokenizer would meet the new weights
            raise EngineError(f"{self.engine.path} was rebuilt while it was opening: open it again")
        self.limits = executor.limits
        seeds = None if seed is None else random.Random(seed)
        self._factory = RequestFactory(
            self.tokenizer, self.engine.eos_token_ids, self.limits, seeds, images=self.image_format
        )
        self._dispatcher = Dispatcher(executor, self.tokenizer)
        self._finalizer = finalize(self, self._dispatcher.close)

    def _open_pooling(self, config: ExecutorConfig) -> None:
        for name, value in self._options.chat.items():
            if name != "trust_special_tokens" and value not in (None, "auto"):
                raise ValueError(f"{name} is for an engine that generates")
        self.pooling = PoolingModel(self.engine, self.tokenizer, config)
        self.limits = self.pooling.pooler.limits
        self._factory = RequestFactory(self.tokenizer, (), self.limits)
        self._finalizer = finalize(self, self.pooling.pooler.close)
        if Engine.open(self.engine.path).config != self.engine.config:
            self.close()
            raise EngineError(f"{self.engine.path} was rebuilt while it was opening: open it again")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends running requests with the reason "abort", and frees the engine's memory."""
        self._dispatcher = None
        self._finalizer()
        for release in self._releases:
            release()

    shutdown = close

    def save(self, engine_dir: str | os.PathLike[str]) -> None:
        """Copies the engine, with the limits that this `LLM` was given."""
        from trtstack_builder.pipeline.copy import copy_engine

        verify_hashes(self.engine)
        stored = {} if self.engine.target == "tensorrt" else self._options.stored
        copy_engine(self.engine.path, Path(engine_dir), stored, show_notice)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = False,
        *,
        priority: int | Sequence[int] | None = 0,
        cache_salt: str | None = None,
        kv_transfer: KvTransfer = KvTransfer.LOCAL,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        **foreign: Any,
    ) -> list[RequestOutput]:
        """Returns one output for each prompt, in order. A lower `priority` runs sooner.

        If a prompt is refused or fails, the others are cancelled and a RequestError names it.
        """
        self._require("generate")
        names = (foreign.pop("inputs", None), foreign.pop("prompt_token_ids", None), prompts)
        given: Any = next((each for each in names if each is not None), None)
        check_neutral("generate", foreign)
        batch, is_one = as_batch(given)
        all_params = _one_each("sampling_params", sampling_params, len(batch))
        priorities = _one_each("priority", 0 if priority is None else priority, len(batch))
        adapters = _one_each("lora_request", lora_request, len(batch))
        requests = []
        for index, (prompt, params, rank) in enumerate(
            zip(batch, all_params, priorities, strict=True)
        ):
            with as_request_error(f"prompt {index}: "):
                prepared = self.prepare(
                    prompt,
                    params,
                    priority=rank,
                    cache_salt=cache_salt,
                    kv_transfer=kv_transfer,
                    lora_request=adapters[index],
                )
            prepared.request.streaming &= prepared.needs_each_token
            requests.append(prepared)
        with show_progress() if use_tqdm else nullcontext(lambda *_: None) as report:
            outputs = run_batch(
                self._open_dispatcher(), requests, lambda n: report("Generating", n, len(batch))
            )
        return OnlyOutput(outputs) if is_one else outputs

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = False,
        *,
        priority: int | Sequence[int] = 0,
        cache_salt: str | None = None,
        kv_transfer: KvTransfer = KvTransfer.LOCAL,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or several. Other keywords go to `chat_prompt`."""
        self._require("generate")
        foreign = {k: template_options.pop(k) for k in template_options.keys() & SAMPLING_OPTIONS}
        check_neutral("chat", foreign)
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
            use_tqdm,
            priority=priority,
            cache_salt=cache_salt,
            kv_transfer=kv_transfer,
            lora_request=lora_request,
        )

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        use_tqdm: bool = False,
    ) -> list[EmbeddingRequestOutput]:
        """Returns one output for each text, in order. One that is too long raises RequestError.

        `truncate_prompt_tokens` keeps its first so many tokens instead, or with -1 all that fit.
        `prompt`, or the checkpoint's of that `prompt_name`, goes before each text.
        """
        options = PoolingOptions(truncate_prompt_tokens, dimensions, prompt_name, prompt)
        inputs = list(map(plain_prompt, as_batch(prompts)[0]))
        pooled = self._pooling_for("embed").run(inputs, options, use_tqdm)
        return [EmbeddingRequestOutput(EmbeddingOutput(row), ids) for row, ids in pooled]

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        *,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        use_tqdm: bool = False,
    ) -> list[ScoringRequestOutput]:
        """Scores each document for the one query, or for its own. Keywords are as in `embed`."""
        options = PoolingOptions(truncate_prompt_tokens, None, prompt_name, prompt)
        pooled = self._pooling_for("score").run(pairs_of(queries, documents), options, use_tqdm)
        return [ScoringRequestOutput(ScoringOutput(score), ids) for [score], ids in pooled]

    def chat_prompt(self, messages: Sequence[Message], **options: Any) -> dict[str, Any]:
        """The prompt for any of the other methods. Keywords are those of `ChatFormat.prompt`."""
        prompt = self.chat_format.prompt(messages, max_tokens=self.limits.max_seq_len, **options)
        fields: dict[str, Any] = {"prompt": prompt.text, "prompt_token_ids": prompt.token_ids}
        if prompt.pictures:
            fields["multi_modal_data"] = {"image": prompt.pictures}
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
        lora_request: LoRARequest | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new in one sequence. Closing or dropping it cancels the request."""
        prepared = self.prepare(
            prompt,
            sampling_params,
            priority=priority,
            cache_salt=cache_salt,
            kv_transfer=kv_transfer,
            lora_request=lora_request,
        )
        deltas = Deltas(prepared, self.tokenizer)
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        job = self._open_dispatcher().job(prepared.request, prepared.text, events.put)
        with self._open_dispatcher().running([job]):
            while True:
                job.check_can_wait()
                if isinstance(event := events.get(), RequestError):
                    raise event
                yield (delta := deltas.of(event))
                if delta.finished:
                    return

    def generate_async(
        self,
        prompt: Prompt | None = None,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        kv_transfer: KvTransfer = KvTransfer.LOCAL,
        lora_request: LoRARequest | None = None,
        **foreign: Any,
    ) -> RequestFuture:
        """`stream` for `async for`, and a future of the whole output.

        Given `streaming`, it starts at once, and yields the output so far in place of deltas.
        """
        given = foreign.pop("inputs", prompt)
        check_neutral("generate_async", foreign)
        prepare = functools.partial(
            self.prepare,
            given,
            sampling_params,
            priority=priority,
            cache_salt=cache_salt,
            kv_transfer=kv_transfer,
            lora_request=lora_request,
        )
        streaming = self._streams_by_default if streaming is None else streaming
        return RequestFuture(prepare, self._open_dispatcher, streaming, self._unstarted)

    def prepare(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        kv_transfer: KvTransfer = KvTransfer.LOCAL,
        lora_request: LoRARequest | None = None,
    ) -> PreparedRequest:
        """Tokenizes and checks a prompt, and makes the streaming request that `submit` takes."""
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        with as_request_error():
            prepared = self._factory.prepare(prompt, params, priority, cache_salt, kv_transfer)
            if lora_request is not None:
                if not isinstance(lora_request, LoRARequest):
                    raise ValueError(f"lora_request must be a LoRARequest, not {lora_request!r}")
                prepared.request.lora_config = lora_request.to_lora_config()
        return prepared

    def check_adapter(self, lora_request: LoRARequest) -> None:
        """Raises ValueError for one that this engine cannot take. It reads no weights."""
        self._open_dispatcher().executor.check_adapter(lora_request.folder())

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

    def get_tokenizer(self) -> LlmTokenizer | None:
        return self.tokenizer

    def failure(self, step_timeout: float = math.inf) -> str | None:
        """Why the engine cannot serve, or None if it can. A step past the timeout has hung."""
        if self.pooling is not None:
            return self.pooling.pooler.failure(step_timeout)
        if (dispatcher := self._dispatcher) is None:
            return "this LLM is closed"
        if not dispatcher.executor.can_enqueue_requests():
            return dispatcher.executor.failure() or "the executor has stopped"
        if (age := dispatcher.executor.iteration_age()) > step_timeout:
            return f"a step has run for {age:.3g} s, and the limit is {step_timeout:g}"
        return dispatcher.executor.failure()

    def get_stats(self, timeout: float | None = None) -> list[IterationStats]:
        """Takes the executor's statistics for the steps since the previous call. It never waits."""
        if self.pooling is not None:
            return []
        return self._open_dispatcher().executor.get_latest_iteration_stats()

    async def get_stats_async(self, timeout: float | None = None) -> AsyncIterator[Any]:
        for step in self.get_stats():
            yield step

    @property
    def executor(self) -> Executor:
        """For its statistics and events. Its requests and responses are this `LLM`'s alone."""
        return self._open_dispatcher().executor

    def get_kv_cache_events(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """Takes the events since the previous call, waiting up to `timeout` seconds for one."""
        if (manager := self.executor.get_kv_cache_event_manager()) is None:
            raise ValueError("KV cache events need KvCacheConfig(event_buffer_max_size=...)")
        events = manager.get_latest_events(None if timeout is None else 1000 * timeout)
        return [event.to_dict() for event in events]

    async def get_kv_cache_events_async(self, timeout: float | None = 2) -> AsyncIterator[Any]:
        """Ends once no event has come for `timeout` seconds."""
        import asyncio

        while events := await asyncio.to_thread(self.get_kv_cache_events, timeout):
            for event in events:
                yield event

    def _require(self, task: str) -> None:
        if (own := self.engine.task) != task:
            advice = f": if the model can, build it with task={task!r}" if own == "generate" else ""
            raise ValueError(f"this engine can {own}, but not {task}{advice}")

    def _pooling_for(self, task: str) -> PoolingModel:
        self._require(task)
        assert self.pooling is not None
        return self.pooling

    def _open_dispatcher(self) -> Dispatcher:
        self._require("generate")
        if (dispatcher := self._dispatcher) is None:
            raise RuntimeError("this LLM is closed")
        return dispatcher


def _one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} prompts")
    return given
