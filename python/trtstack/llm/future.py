"""What `LLM.generate_async` returns: a stream of deltas, or TensorRT-LLM's future."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from trtstack.llm.deltas import Deltas, empty_outputs, extend
from trtstack.llm.dispatcher import Dispatcher, Event, Job
from trtstack.llm.outputs import RequestError, RequestOutput
from trtstack.llm.requests import PreparedRequest

if TYPE_CHECKING:
    import asyncio


class _Inbox:
    """All that a job refers to, so that a future which is dropped can cancel it."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.waiters: deque[Callable[[], object]] = deque()

    def put(self, event: Event) -> None:
        self.events.append(event)
        for _ in range(len(self.waiters)):
            with contextlib.suppress(RuntimeError):  # its loop is closed
                self.waiters.popleft()()


class RequestFuture(RequestOutput, AsyncGenerator[RequestOutput, None]):
    """A request in progress, whose fields hold what has been read of it so far.

    `result()` and `await` give its whole output. What iterating gives depends on `streaming`:
    itself after each step if True, itself once at the end if False, and deltas if None.
    Dropping it, Ctrl-C or cancelling a task that waits for it cancels the request.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        prepare: Callable[[], PreparedRequest],
        dispatcher: Callable[[], Dispatcher],
        streaming: bool | None,
        unstarted: weakref.WeakValueDictionary[int, RequestFuture],
    ) -> None:
        super().__init__("", None, [], None, [], False, 0)
        self.streaming = streaming
        self._dispatcher, self._unstarted = dispatcher, unstarted
        self._inbox, self._lock = _Inbox(), threading.RLock()
        self._job: Job | None = None
        self._error: Exception | None = None
        self._closed = False
        try:
            self._prepared = prepared = prepare()
        except Exception as error:
            self._error = error
        else:
            self.prompt, self.prompt_token_ids = prepared.prompt, prepared.token_ids
            self.outputs = empty_outputs(prepared)
            prepared.request.streaming &= streaming is not False or prepared.needs_each_token
        if streaming is None:  # it may be a stream, which starts and raises when it is first read
            unstarted[id(self)] = self
        else:
            self._start()
            self._check()

    def result(self, timeout: float | None = None) -> RequestOutput:
        """After `timeout` seconds, raises TimeoutError and lets the request run on."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self._start_all()
        while not self.finished:
            self._step(deadline)
        return self._whole()

    async def aresult(self) -> RequestOutput:
        self._start_all()
        while not self.finished:
            await self._async_step()
        return self._whole()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self.aresult().__await__()

    def done(self) -> bool:
        self._start_all()
        return self._job is None or self._job.settled

    def abort(self) -> None:
        """The output keeps what was read, and ends with the reason "abort"."""
        self._start()
        if self._job is not None:
            self._job.cancel()

    def aborted(self) -> bool:
        return self._job is not None and self._job.cancelled

    def __iter__(self) -> Iterator[RequestOutput]:
        return self

    def __next__(self) -> RequestOutput:
        self._start_all()
        if self.finished:
            raise StopIteration
        self._step(None)
        while not (self.streaming or self.finished):
            self._step(None)
        return self

    async def asend(self, _: None) -> RequestOutput:
        if self.finished or self._closed:
            raise StopAsyncIteration
        if self.streaming is False:
            await self.aresult()
            return self
        if self._job is None:
            import asyncio  # here: it is slow to import, and a caller of this method has it already

            self._start(asyncio.get_running_loop())
        try:
            delta = await self._async_step()
        except BaseException:
            self._closed = True
            raise
        if delta is None:
            raise StopAsyncIteration
        return self if self.streaming else delta

    async def athrow(self, error: Any, *_: Any) -> RequestOutput:
        self._closed = True
        self._unstarted.pop(id(self), None)
        if self._job is not None:
            self._job.cancel()
        raise error

    def _start_all(self) -> None:
        """Futures that were made together run together, whichever is waited for first."""
        for reference in self._unstarted.valuerefs():
            if (future := reference()) is not None:
                future._start()

    def _start(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """In `loop`, a whole step's events take one wake-up."""
        with self._lock:
            if self._job is None and self._error is None:
                try:
                    dispatcher, prepared = self._dispatcher(), self._prepared
                    self._deltas = Deltas(prepared, dispatcher.tokenizer)
                    job = dispatcher.job(prepared.request, prepared.text, self._inbox.put, loop)
                    weakref.finalize(self, job.cancel)
                    dispatcher.start([job])
                    self._job, self.request_id = job, str(job.request_id)
                except Exception as error:
                    self._error = error
            self._unstarted.pop(id(self), None)

    def _check(self) -> Job:
        if self._error is not None:
            raise copy.copy(self._error)  # whose traceback would keep this future alive
        assert self._job is not None
        return self._job

    def _take(self) -> RequestOutput | None:
        """Reads one event, if one has come."""
        with self._lock:
            if self._inbox.events:
                if not isinstance(event := self._inbox.events.popleft(), RequestError):
                    extend(self, delta := self._deltas.of(event))
                    return delta
                self._error = event
            self._check()
            return None

    def _is_idle(self) -> bool:
        with self._lock:
            return not (self._inbox.events or self.finished or self._error)

    def _step(self, deadline: float | None) -> None:
        """Reads the next event, unless another reader has finished the request."""
        job = self._check()
        while not self.finished:
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0 and not job.settled:
                raise TimeoutError("the request has not finished in time")
            with _cancelling(job):
                job.check_can_wait()
                if self._take() is not None:
                    return
                woken = threading.Event()
                self._inbox.waiters.append(woken.set)
                if self._is_idle():
                    woken.wait(left)

    async def _async_step(self) -> RequestOutput | None:
        import asyncio

        job, loop = self._check(), asyncio.get_running_loop()
        with _cancelling(job):
            job.check_can_wait(job.loop and loop)
            while not self.finished:
                if (delta := self._take()) is not None:
                    return delta
                woken = asyncio.Event()
                wake = functools.partial(loop.call_soon_threadsafe, woken.set)
                self._inbox.waiters.append(woken.set if job.loop else wake)
                if self._is_idle():
                    await woken.wait()
        return None

    def _whole(self) -> RequestOutput:
        whole = RequestOutput(*(getattr(self, f.name) for f in dataclasses.fields(RequestOutput)))
        whole.outputs = [dataclasses.replace(output) for output in self.outputs]
        return whole


@contextlib.contextmanager
def _cancelling(job: Job) -> Iterator[None]:
    try:
        yield
    except BaseException:
        job.cancel()
        raise
