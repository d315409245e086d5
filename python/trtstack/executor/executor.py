"""The executor's Python face: argument forms, and waits that Ctrl-C can interrupt."""

import itertools
import math
import os
import time
from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self, overload

from trtstack import _executor
from trtstack.adapters import AdapterReader
from trtstack.engine import Engine
from trtstack.executor.config import ExecutorConfig, ExecutorLimits, ModelType
from trtstack.executor.finalizers import finalize
from trtstack.executor.guided_decoding import complete_for_engine
from trtstack.executor.kv_cache import KVCacheEventManager
from trtstack.executor.processors import ProcessorCalls
from trtstack.executor.request import Request
from trtstack.executor.response import Response, response_from_native
from trtstack.executor.stats import (
    IterationStats,
    RequestStatsPerIteration,
    iteration_stats_from_native,
    request_stats_from_native,
)

# Python handles signals only between calls into C++, so no call waits for longer than this.
_LONGEST_WAIT_MS = 100
_INHERITED = "an LLM or executor does not survive fork(): open it in the child process"


class Executor:
    """Runs an engine directory on its own thread. Every method may be called from any thread."""

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        model_type: ModelType = ModelType.DECODER_ONLY,
        executor_config: ExecutorConfig | None = None,
    ) -> None:
        if model_type is not ModelType.DECODER_ONLY:
            raise ValueError(f"model_type must be ModelType.DECODER_ONLY, not {model_type}")
        given = executor_config or ExecutorConfig()
        if windows := given.kv_cache_config.max_attention_window:
            Engine.open(os.fsdecode(model_path)).check_windows(windows, given.max_seq_len)
        config = given._to_native()
        config["guided_decoding_config"] = complete_for_engine(
            config["guided_decoding_config"], Path(os.fsdecode(model_path))
        )
        self._processors = ProcessorCalls()
        if processors := config["logits_post_processor_config"]:
            config["logits_post_processor_config"] = self._processors.wrap_config(processors)
        self._adapters = AdapterReader(Path(os.fsdecode(model_path)))
        config["peft_cache_config"] = (config["peft_cache_config"] or {}) | {
            "load": self._adapters.load
        }
        self._opened = _executor.Executor(os.fsencode(model_path), config)
        self._pid = os.getpid()
        self.limits = ExecutorLimits(**self._native.limits())
        self._has_events = bool(given.kv_cache_config.event_buffer_max_size)
        # Also runs at exit, so that the engine's threads have stopped before the process does.
        finalize(self, partial(_shut_down, self._opened, self._pid, cancel=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self.shutdown(cancel=error_type is not None)
        finally:  # Ctrl-C may end that wait
            self.shutdown(cancel=True)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has the executor's locks but not its threads."""
        return os.getpid() != self._pid

    def check_not_inherited(self) -> None:
        if self.is_inherited:
            raise RuntimeError(_INHERITED)

    def check_can_wait(self) -> None:
        self.check_not_inherited()
        self._processors.check_outside()

    @property
    def _native(self) -> _executor.Executor:
        self.check_not_inherited()
        return self._opened

    def shutdown(self, *, cancel: bool = False) -> None:
        """Refuses new requests, and waits for the accepted ones to finish or to be cancelled."""
        self._processors.check_outside()
        _shut_down(self._opened, self._pid, cancel)

    def can_enqueue_requests(self) -> bool:
        return not self.is_inherited and self._native.can_enqueue_requests()

    def failure(self) -> str | None:
        """Why the latest step failed, if it did. A later step that succeeds clears it."""
        return _INHERITED if self.is_inherited else self._native.failure()

    def iteration_age(self) -> float:
        """Seconds that the iteration in progress has run, or 0 while idle. It grows in a hang."""
        return self._native.iteration_age()

    def check_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Raises ValueError for a PEFT folder whose settings or shapes the engine cannot take."""
        self._adapters.check(Path(folder))

    def enqueue_request(self, request: Request) -> int:
        return self.enqueue_requests([request])[0]

    def enqueue_requests(self, requests: Iterable[Request]) -> list[int]:
        """Enqueues all of the requests, or raises and enqueues none.

        Raises QueueFullError, or ValueError for a field of the wrong type. A request that the
        engine cannot serve does not raise: it gets an error response.
        """
        native, fields = self._native, [self._to_native(request) for request in requests]
        accepted: list[list[int]] = []
        try:
            # Ctrl-C is raised as soon as a call returns. This way, the ids are stored before that.
            accepted.extend(map(native.enqueue_requests, [fields]))
            return accepted[0]
        except BaseException:
            for request_id in itertools.chain(*accepted):
                native.cancel_request(request_id)
            raise

    @overload
    def await_responses(self, timeout: timedelta | None = None) -> list[Response]: ...
    @overload
    def await_responses(self, id: int, timeout: timedelta | None = None) -> list[Response]: ...
    @overload
    def await_responses(
        self, ids: Iterable[int], timeout: timedelta | None = None
    ) -> list[list[Response]]: ...

    def await_responses(self, *args: Any, **keywords: Any) -> list[Response] | list[list[Response]]:
        """Waits until there is a response, the timeout has passed, or the executor has stopped.

        Waiting for one request that is unknown, or whose last response was taken, is a ValueError.
        In a list of ids, such a request gets an empty list.
        """
        selection, timeout = _selection_and_timeout(*args, **keywords)
        deadline = math.inf if timeout is None else time.monotonic() + timeout.total_seconds()
        if isinstance(selection, Iterable):
            return [self._await_unless_ended(request_id, deadline) for request_id in selection]
        return self._await(selection, deadline)

    def get_num_responses_ready(self, id: int | None = None) -> int:
        return self._native.get_num_responses_ready(id)

    def cancel_request(self, id: int) -> None:
        """Asynchronous. The request ends as CANCELLED and keeps its tokens."""
        self._native.cancel_request(id)

    def cancel_sequence(self, id: int, sequence_index: int) -> None:
        """Cancels one sequence of a request; its other sequences go on."""
        self._native.cancel_sequence(id, sequence_index)

    def get_latest_iteration_stats(self) -> list[IterationStats]:
        """Takes what has been buffered since the previous call."""
        return list(map(iteration_stats_from_native, self._native.get_latest_iteration_stats()))

    def get_latest_request_stats(self) -> list[RequestStatsPerIteration]:
        """Empty unless `ExecutorConfig.request_stats_max_iterations` is set."""
        return list(map(request_stats_from_native, self._native.get_latest_request_stats()))

    def initial_stats(self) -> IterationStats:
        """The sizes of the batch, the pools and the tiers, from before the first iteration."""
        return iteration_stats_from_native(self._native.initial_stats())

    def get_kv_cache_event_manager(self) -> KVCacheEventManager | None:
        """None unless `KvCacheConfig.event_buffer_max_size` is set."""
        return KVCacheEventManager(lambda: self._native) if self._has_events else None

    def _to_native(self, request: Request) -> dict[str, Any]:
        fields = request._to_native()
        if request.logits_post_processor is not None:
            fields["logits_post_processor"] = self._processors.wrap(request.logits_post_processor)
        if request.lora_config is not None:
            fields["lora_config"] = request.lora_config._for_engine(self._adapters)
        dense_bias: Any = request.embedding_bias
        if dense_bias is not None and len(dense_bias) != self.limits.vocab_size:
            raise ValueError(
                f"embedding_bias has {len(dense_bias)} values, "
                f"but the vocabulary has {self.limits.vocab_size} tokens"
            )
        return fields

    def _await(self, request_id: int | None, deadline: float) -> list[Response]:
        self._processors.check_outside()
        native = self._native
        while True:
            # Asked first: once the executor has stopped, the next wait sees all it will ever say.
            stopped = not native.can_enqueue_requests() and native.shutdown(0)
            left_ms = max(0.0, 1000 * (deadline - time.monotonic()))
            responses = native.await_responses(
                request_id, math.ceil(min(left_ms, _LONGEST_WAIT_MS))
            )
            if responses or stopped or left_ms <= _LONGEST_WAIT_MS:
                return list(map(response_from_native, responses))

    def _await_unless_ended(self, request_id: int, deadline: float) -> list[Response]:
        try:
            return self._await(request_id, deadline)
        except ValueError:  # raising would lose the responses already taken for earlier ids
            return []


def _selection_and_timeout(
    first: Any = None, /, timeout: Any = None, *, id: Any = None, ids: Any = None
) -> tuple[int | Iterable[int] | None, timedelta | None]:
    """Sorts out the three forms of `await_responses`."""
    if timeout is None and isinstance(first, timedelta | float):
        first, timeout = None, first
    if isinstance(timeout, float):  # seconds, which TensorRT-LLM's bindings accept too
        timeout = timedelta(seconds=timeout)
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
    selections = [given for given in (first, id, ids) if given is not None]
    if len(selections) > 1:
        raise TypeError("await_responses takes either one id or one list of ids")
    return (selections[0] if selections else None), timeout


def _shut_down(native: _executor.Executor, pid: int, cancel: bool) -> None:
    if os.getpid() != pid:  # a forked child has none of the threads that it would wait for
        return
    if cancel:
        native.shutdown(0)  # first, so that no request slips in after the cancellation
        native.cancel_all_requests()
    while not native.shutdown(_LONGEST_WAIT_MS):
        pass
