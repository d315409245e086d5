"""The engine that Dynamo's runtime drives."""

import asyncio
import functools
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

import uvloop
from dynamo.common.backend import EngineConfig, LLMEngine, LlmRegistration, Worker, WorkerConfig
from dynamo.common.backend.health_check import build_health_check_payload
from dynamo.common.backend.publisher import ComponentSnapshot, PushSource
from dynamo.common.utils.token_ids import normalize_request_token_ids
from dynamo.llm import exceptions

from trtstack.dynamo import requests
from trtstack.dynamo.kv_events import EventRelay
from trtstack.frontend.admission import Admission
from trtstack.frontend.choices import Choices
from trtstack.frontend.failures import Cause, Failure
from trtstack.frontend.metrics import Metrics, ServerMetrics
from trtstack.llm import LLM

_POLL_SECONDS = 0.25
_SECONDS_FOR_LAST_WORDS = 1
_ERRORS = {
    Cause.REFUSED: exceptions.InvalidArgument,
    Cause.TOO_LARGE: exceptions.InvalidArgument,
    Cause.BUSY: functools.partial(exceptions.HttpError, 503),
    Cause.FAILED: exceptions.Unknown,
    Cause.UNAVAILABLE: exceptions.EngineShutdown,  # the front end may move the request elsewhere
}
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_queue_size: int
    step_timeout: float  # seconds
    drain_timeout: float


def run_worker(llm: LLM, limits: Limits, config: dict[str, Any]) -> None:
    """Until a signal has drained it. `config` has fields of Dynamo's `WorkerConfig`."""

    async def run() -> None:
        engine = _Engine(llm, limits, config["model_name"], config["served_model_name"])
        await Worker(engine, WorkerConfig(**config)).run()

    # Dynamo handles these two, and then calls Python's handler, which would end the event loop.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        uvloop.run(run())
    except Exception as error:  # its runtime raises this very class
        raise RuntimeError(f"Dynamo: {error}") from None


class _Engine(LLMEngine):  # type: ignore[misc]
    def __init__(self, llm: LLM, limits: Limits, card: str, name: str) -> None:
        self._llm, self._limits, self._card, self._name = llm, limits, card, name
        manager = llm.executor.get_kv_cache_event_manager()
        assert manager is not None
        self._events = EventRelay(manager)
        capacity = llm.limits.max_batch_size + limits.max_queue_size
        self._admission = Admission(max_requests=sys.maxsize, max_sequences=capacity, max_size=0)
        self._metrics = Metrics(llm, name)
        self._exporter = ServerMetrics([self._metrics], self._admission)
        self._exported = self._exporter.render().decode()  # for Dynamo's threads to read
        self._snapshots: Any = None
        self._watcher: asyncio.Task[None] | None = None

    @classmethod
    async def from_args(cls, argv: list[str] | None = None) -> Any:
        raise TypeError("`trtstack dynamo` reads the command line")

    async def start(self, worker_id: int) -> EngineConfig:
        limits = self._llm.limits
        self._watcher = asyncio.create_task(self._watch())
        sizes = LlmRegistration(
            context_length=limits.max_seq_len,
            kv_cache_block_size=self._llm.executor.initial_stats().kv_cache_stats.tokens_per_block,
            total_kv_blocks=self._events.num_blocks,
            max_num_seqs=limits.max_batch_size,
            max_num_batched_tokens=limits.max_num_tokens,
        )
        return EngineConfig(model=self._card, served_model_name=self._name, llm=sizes)

    async def generate(self, request: Any, context: Any) -> AsyncGenerator[requests.Json, None]:
        arrival, llm = time.monotonic(), self._llm
        try:
            prepared = requests.prepare(llm, normalize_request_token_ids(request))
        except ValueError as error:
            raise exceptions.InvalidArgument(str(error)) from None
        choices = Choices([prepared], self._metrics, arrival)
        left = exceptions.Cancelled("the client has gone")
        stopped = context.async_killed_or_stopped()  # which also ends a request that is queued
        stopped.add_done_callback(lambda _: choices.end(left))
        try:
            with self._admission.ticket(choices.end) as ticket:
                self._admission.hold(ticket, sequences=1, size=0)  # so that it never gives way
                choices.start(llm)
                is_last = False
                while not is_last:
                    pieces, is_last = await choices.read(), choices.finished
                    yield requests.chunk_of(pieces[0], choices, llm)
        except Failure as failure:
            raise _ERRORS[failure.cause](str(failure)) from None
        except exceptions.Cancelled:
            yield {"index": 0, "token_ids": [], "finish_reason": "cancelled"}
        finally:
            choices.end(left)
            stopped.cancel()

    async def kv_event_sources(self) -> list[PushSource]:
        return [PushSource(on_ready=self._events.start)]

    def component_metrics_dp_ranks(self) -> list[int]:
        return [0]

    def attach_snapshot_publisher(self, publisher: Any) -> None:
        self._snapshots = publisher

    async def register_prometheus(self, metrics: Any) -> None:
        metrics.register_prometheus_expfmt_callback(lambda: self._exported)

    async def health_check_payload(self) -> Any:
        return build_health_check_payload(bos_token_id=0)

    async def cleanup(self) -> None:
        """Dynamo has withdrawn this worker by now, but does not wait for its requests."""
        deadline = time.monotonic() + self._limits.drain_timeout
        while self._admission.sequences and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if self._watcher is not None:
            self._watcher.cancel()
        self._admission.end_all(Failure("the worker is shutting down", Cause.UNAVAILABLE))
        await asyncio.to_thread(self._events.stop)

    async def _watch(self) -> None:
        """A worker whose engine has failed must leave, or the router would go on choosing it."""
        while (failure := self._llm.failure(self._limits.step_timeout)) is None:
            self._exported = self._exporter.render().decode()
            if self._snapshots is not None:
                self._snapshots.publish(0, self._snapshot())
            await asyncio.sleep(_POLL_SECONDS)
        _logger.error("the worker exits: %s", failure)
        self._admission.end_all(Failure(failure, Cause.UNAVAILABLE))
        await asyncio.sleep(_SECONDS_FOR_LAST_WORDS)
        os._exit(1)  # an orderly exit would wait for a step that has hung

    def _snapshot(self) -> ComponentSnapshot:
        pools, blocks = self._metrics.kv_cache, self._events.num_blocks
        assert pools is not None
        usage = pools.used_num_blocks / pools.max_num_blocks
        return ComponentSnapshot(
            kv_used_blocks=round(usage * blocks),
            kv_total_blocks=blocks,
            gpu_cache_usage=usage,
            dp_rank=0,
            kv_cache_hit_rate=pools.cache_hit_rate,
        )
