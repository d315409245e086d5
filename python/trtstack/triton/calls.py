"""Runs the fronts' requests on the one `LLM`."""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from trtstack.llm import LLM, Job, RequestError, Update
from trtstack.triton.link import Link, Message
from trtstack.triton.outputs import SequenceOutput
from trtstack.triton.requests import Row, check_logits, count_sequences, read_row
from trtstack.triton.settings import Settings

_QUICK_BYTES = 16 << 10  # a request of no more is prepared at once, on its link's thread
_PREPARING_THREADS = 2


@dataclass
class _Call:
    """One Triton request. It has a job for each row of its batch."""

    link: Link
    id: int
    request_id: str  # the client's own; it may be empty, or shared
    salt: bytes
    held: int = 0  # sequences, which count against the queue
    rows: list[Row] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    outputs: dict[tuple[int, int], SequenceOutput] = field(default_factory=dict)
    num_finished: int = 0
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True
        for job in self.jobs:
            job.cancel()


class _QueueFullError(Exception):
    pass


class Calls:
    """Each link has a thread in `serve`; results arrive on the LLM's own."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._llm = llm
        self._exclude_input = settings.exclude_input_in_output
        self._capacity = llm.limits.max_batch_size + settings.max_queue_size
        self._lock = threading.Lock()
        self._running: dict[tuple[Link, int], _Call] = {}
        self._held = 0
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "trtstack-prepare")

    def serve(self, link: Link) -> None:
        """Returns once the link has ended, and cancels what came over it."""
        for message in link.receive():
            if rows := message.get("rows"):
                salt = rows[0].get("cache_salt", b"")
                call = _Call(link, message["call"], message["request_id"], salt)
                with self._lock:
                    self._running[link, call.id] = call
                self._advance(call, self._start(call, rows, message["size"] <= _QUICK_BYTES))
            elif running := self._running.get((link, message["call"])):
                running.cancel()
        for call in self._snapshot():
            if call.link is link:
                call.cancel()

    def close(self) -> None:
        self._preparing.shutdown(cancel_futures=True)

    def _advance(self, call: _Call, steps: Iterator[bool]) -> None:
        """Takes steps until one gives way. The rest then waits its turn on a preparing thread."""
        try:
            while not call.cancelled:
                if (goes_on := next(steps, None)) is None:
                    if call.cancelled:  # while its last row was being submitted
                        call.cancel()
                    return
                if not goes_on:
                    self._preparing.submit(self._advance, call, steps)
                    return
            self._end(call, {"sequences": []})
            call.cancel()
        except ValueError as error:
            self._fail(call, str(error), "INVALID_ARG")
        except _QueueFullError as error:
            self._fail(call, str(error), "UNAVAILABLE")
        except Exception as error:  # it fails alone: every other request depends on this thread
            self._fail(call, repr(error), "INTERNAL")

    def _start(self, call: _Call, rows: list[Message], is_quick: bool) -> Iterator[bool]:
        """A large request gives way before each row, so that it holds up no other."""
        if any(row.get("stop") for row in rows):
            self._stop(call)
            return
        self._admit(call, count_sequences(rows))
        for fields in rows:
            yield is_quick
            call.rows.append(read_row(fields, self._llm, self._exclude_input))
        check_logits(call.rows, self._llm.limits)
        for index, row in enumerate(call.rows):
            yield is_quick
            receive = functools.partial(self._receive, call, index)
            call.jobs.append(self._llm.submit(row.request, receive, text=row.text))

    def _admit(self, call: _Call, sequences: int) -> None:
        with self._lock:
            if self._held and self._held + sequences > self._capacity:
                raise _QueueFullError(
                    f"the queue is full: {self._held} of {self._capacity} sequences are held. "
                    "Try again later, or raise max_queue_size"
                )
            self._held += sequences
            call.held = sequences

    def _stop(self, stopper: _Call) -> None:
        if not stopper.request_id:
            raise ValueError("a request with `stop` needs the id of the request that it stops")
        for call in self._snapshot():
            if (call.request_id, call.salt) == (stopper.request_id, stopper.salt):
                call.cancel()
        self._end(stopper, {"sequences": []})

    def _receive(self, call: _Call, index: int, event: Update | RequestError) -> None:
        if isinstance(event, RequestError):
            self._fail(call, str(event), "INVALID_ARG" if event.refused else "INTERNAL")
            return
        row, key = call.rows[index], (index, event.result.sequence_index)
        if (output := call.outputs.get(key)) is None:
            output = call.outputs[key] = SequenceOutput(row, index)
        output.add(event)
        call.num_finished += event.finished
        streams = row.fields.get("stream", False)
        if call.num_finished == len(call.rows):
            last = [output] if streams else call.outputs.values()
            self._end(call, {"sequences": [sequence.take() for sequence in last]})
        elif streams:
            call.link.send({"call": call.id, "final": False, "sequences": [output.take()]})

    def _fail(self, call: _Call, reason: str, code: str) -> None:
        self._end(call, {"error": reason, "code": code})
        call.cancel()

    def _end(self, call: _Call, message: Message) -> None:
        with self._lock:
            if self._running.pop((call.link, call.id), None) is not None:
                self._held -= call.held
                call.link.send({"call": call.id, "final": True, **message})

    def _snapshot(self) -> list[_Call]:
        with self._lock:
            return list(self._running.values())
