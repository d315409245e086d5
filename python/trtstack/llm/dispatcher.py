"""The one thread that takes the executor's responses and hands them to their callers."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from trtstack.executor import ErrorKind, Executor, Request, Response
from trtstack.llm.generation import Generation, TextOptions, Update
from trtstack.llm.outputs import RequestError
from trtstack.text import Tokenizer

if TYPE_CHECKING:
    import asyncio

Event: TypeAlias = Update | RequestError
Receiver: TypeAlias = Callable[[Event], object]


@dataclass(eq=False)
class Job:
    """A request and where its events go. `receive` runs in `loop`, else on the dispatcher."""

    executor: Executor
    request: Request
    generation: Generation
    receive: Receiver
    loop: asyncio.AbstractEventLoop | None = None
    request_id: int | None = None
    settled: bool = False  # its last event has been sent

    def cancel(self) -> None:
        """From any thread, any number of times. The last event still comes."""
        if self.request_id is not None and not self.settled:
            self.executor.cancel_request(self.request_id)


class Dispatcher:
    """Owns an executor. Text is decoded here, so a stop string works however slow the caller is.

    It takes no lock, because the garbage collector may end a stream, or close the dispatcher, at
    any point on any thread. Instead a job is registered under its client id before it is enqueued.
    """

    def __init__(self, executor: Executor, tokenizer: Tokenizer | None) -> None:
        self.executor = executor
        self.tokenizer = tokenizer
        self._jobs: dict[int | None, Job] = {}
        self._client_ids = itertools.count()
        self._thread = threading.Thread(target=self._run, name="trtstack-dispatcher", daemon=True)
        self._thread.start()

    def job(
        self,
        request: Request,
        text: TextOptions | None,
        receive: Receiver,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Job:
        """A job that has not started."""
        generation = Generation(request, self.tokenizer, text)
        return Job(self.executor, request, generation, receive, loop)

    @contextlib.contextmanager
    def running(self, jobs: list[Job]) -> Iterator[None]:
        """Starts the jobs. Those that are unfinished when the block is left are cancelled."""
        try:
            self.start(jobs)
            yield
        finally:
            for job in jobs:
                job.cancel()

    def close(self) -> None:
        """Cancels every job; each still gets its last event."""
        self.executor.shutdown(cancel=True)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def start(self, jobs: list[Job]) -> None:
        """Starts all of the jobs, or raises and starts none."""
        requests = [copy.copy(job.request) for job in jobs]  # the client id is ours
        for job, request in zip(jobs, requests, strict=True):
            request.client_id = next(self._client_ids)
            self._jobs[request.client_id] = job
        try:
            request_ids = self.executor.enqueue_requests(requests)
        except Exception:
            for request in requests:
                del self._jobs[request.client_id]
            raise
        for job, request_id in zip(jobs, request_ids, strict=True):
            job.request_id = request_id

    def _run(self) -> None:
        while responses := self.executor.await_responses():
            by_loop: dict[asyncio.AbstractEventLoop | None, list[tuple[Job, Event]]] = {}
            for response in responses:
                job = self._jobs[response.client_id]
                if response.has_error() or response.result.is_final:
                    del self._jobs[response.client_id]
                if not job.settled and (event := self._advance(job, response)):
                    job.settled = isinstance(event, RequestError) or event.finished
                    by_loop.setdefault(job.loop, []).append((job, event))
            for loop, events in by_loop.items():
                _send(loop, events)

    def _advance(self, job: Job, response: Response) -> Event | None:
        job.request_id = response.request_id  # a response can overtake `start`
        if response.has_error():
            refused = response.error_kind is ErrorKind.REFUSED
            return RequestError(response.error_msg, refused=refused)
        result = response.result
        try:
            update = job.generation.advance(response.request_id, result)
        except Exception as error:  # it fails alone: other callers depend on this thread
            job.cancel()
            return RequestError(f"the output could not be decoded: {error!r}", refused=False)
        if update and update.finish_reason and not result.is_sequence_final:
            self.executor.cancel_sequence(response.request_id, result.sequence_index)
        return update


def _send(loop: asyncio.AbstractEventLoop | None, events: list[tuple[Job, Event]]) -> None:
    if loop is None:
        _deliver(events)
        return
    try:
        loop.call_soon_threadsafe(_deliver, events)  # one wake-up for a whole step's tokens
    except RuntimeError:  # the loop is closed, so nobody is listening
        for job, _ in events:
            job.cancel()


def _deliver(events: list[tuple[Job, Event]]) -> None:
    for job, event in events:
        try:
            job.receive(event)
        except Exception:  # the other jobs still need their events
            job.cancel()
            sys.excepthook(*sys.exc_info())
