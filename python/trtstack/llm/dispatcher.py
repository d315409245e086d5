"""The one thread that takes the executor's responses and hands them to their callers."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, TypeAlias

from trtstack.conversation import TextOptions
from trtstack.executor import ErrorKind, Executor, FinishReason, Request, Response, Result
from trtstack.llm.generation import Generation, Update
from trtstack.llm.outputs import RequestError
from trtstack.text import Tokenizer

if TYPE_CHECKING:
    import asyncio

Event: TypeAlias = Update | RequestError
Receiver: TypeAlias = Callable[[Event], object]

_MOST_TOKENS_AT_ONCE = 64  # in a response that is decoded as soon as it comes


@dataclass(eq=False)
class Job:
    """A request and where its events go. `receive` runs in `loop`, else on the dispatcher."""

    executor: Executor
    dispatcher_thread: threading.Thread
    request: Request
    generation: Generation
    receive: Receiver
    loop: asyncio.AbstractEventLoop | None = None
    request_id: int | None = None
    cancelled: bool = False
    settled: bool = False  # its last event has been sent

    def cancel(self) -> None:
        """From any thread, any number of times. A stream gets no more tokens, but still its end."""
        self.cancelled = True
        if self.request_id is not None and not self.settled and not self.executor.is_inherited:
            self.executor.cancel_request(self.request_id)

    def check_can_wait(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Raises if a caller that waited here, in `loop`, would never get the job's events."""
        self.executor.check_can_wait()
        if threading.current_thread() is self.dispatcher_thread:
            raise RuntimeError(
                "a `submit` callback cannot wait for this LLM, since it runs on the thread that "
                "delivers every result: call `submit` instead, or wait on another thread"
            )
        if loop is not self.loop:
            raise RuntimeError("a stream must be read in the event loop that started it")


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
        return Job(self.executor, self._thread, request, generation, receive, loop)

    @contextlib.contextmanager
    def running(self, jobs: list[Job]) -> Iterator[None]:
        """Starts jobs to wait for. Those that are unfinished when it is left are cancelled."""
        for job in jobs[:1]:
            job.check_can_wait(job.loop)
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
        request_ids: list[int] = []
        for request in requests:
            request.client_id = next(self._client_ids)
        try:
            for job, request in zip(jobs, requests, strict=True):
                self._jobs[request.client_id] = job
            request_ids = self.executor.enqueue_requests(requests)
            for job, request_id in zip(jobs, request_ids, strict=True):
                job.request_id = request_id
        except BaseException:  # Ctrl-C too
            for request in requests:
                self._jobs.pop(request.client_id, None)
            for request_id in request_ids:
                self.executor.cancel_request(request_id)
            raise

    def _run(self) -> None:
        try:
            for responses in _short_ones_first(self.executor):
                self._dispatch(responses)
        except BaseException as error:  # out of memory, say: no caller may be left waiting
            self.executor.shutdown(cancel=True)
            for job in list(self._jobs.values()):
                failure = RequestError(f"results can no longer be read: {error!r}", refused=False)
                _send(job.loop, [(job, failure)] * (not job.settled))
            raise

    def _dispatch(self, responses: list[Response]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop | None, list[tuple[Job, Event]]] = {}
        for response in responses:
            is_last = response.has_error() or response.result.is_final
            job = (self._jobs.pop if is_last else self._jobs.get)(response.client_id, None)
            if job is not None and not job.settled and (event := self._advance(job, response)):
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
        if job.cancelled and job.request.streaming:  # what is still queued is not decoded
            if not result.is_sequence_final:
                return None
            if not job.request.return_all_generated_tokens:
                result = _cut_short(result)
        try:
            update = job.generation.advance(response.request_id, result)
        except BaseException as error:  # it fails alone, even by a panic of the tokenizer's
            job.cancel()
            return RequestError(f"the output could not be decoded: {error!r}", refused=False)
        if update and update.finish_reason and not result.is_sequence_final:
            self.executor.cancel_sequence(response.request_id, result.sequence_index)
        return update


def _short_ones_first(executor: Executor) -> Iterator[list[Response]]:
    """Responses until the executor stops, each request's in order.

    Long ones come one at a time, so that many whole answers hold up nobody's next token.
    """
    put_off: dict[int, deque[Response]] = {}  # by request
    while (come := executor.await_responses(timedelta() if put_off else None)) or put_off:
        responses = []
        for response in _beam_by_beam(come):
            if response.request_id in put_off or _length(response) > _MOST_TOKENS_AT_ONCE:
                put_off.setdefault(response.request_id, deque()).append(response)
            else:
                responses.append(response)
        if put_off:
            shortest = min(put_off, key=lambda request_id: _length(put_off[request_id][0]))
            responses.append(put_off[shortest].popleft())
            if not put_off[shortest]:
                del put_off[shortest]
        yield responses


def _beam_by_beam(responses: list[Response]) -> Iterator[Response]:
    for response in responses:
        if response.has_error() or (beams := response.result.beams) is None:
            yield response
        else:
            yield from (Response(response.request_id, beam, response.client_id) for beam in beams)


def _length(response: Response) -> int:
    return 0 if response.has_error() else len(response.result.output_token_ids[0])


def _cut_short(result: Result) -> Result:
    """A sequence's last result without its tokens, which would follow a gap."""
    return dataclasses.replace(
        result,
        output_token_ids=[[]],
        finish_reasons=[FinishReason.CANCELLED],
        end_token=None,
        top_log_probs=None,
        generation_logits=None,
        log_probs=None,
        cum_log_probs=None,
    )


def _send(loop: asyncio.AbstractEventLoop | None, events: list[tuple[Job, Event]]) -> None:
    if loop is None:
        _deliver(iter(events), None)
        return
    try:
        loop.call_soon_threadsafe(_deliver, iter(events), loop)  # one wake-up for a whole step
    except RuntimeError:  # the loop is closed, so nobody is listening
        for job, _ in events:
            job.cancel()


def _deliver(events: Iterator[tuple[Job, Event]], loop: asyncio.AbstractEventLoop | None) -> None:
    """Whatever a receiver raises ends its own job, and the others still get their events."""
    for job, event in events:
        try:
            job.receive(event)
        except BaseException as error:
            job.cancel()
            if loop is not None and isinstance(error, KeyboardInterrupt | SystemExit):
                loop.call_soon(_deliver, events, loop)  # these stop a loop, but it may run again
                raise
            with contextlib.suppress(BaseException):  # the hook is the program's own, too
                sys.excepthook(type(error), error, error.__traceback__)
