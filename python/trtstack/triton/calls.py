"""Runs the fronts' requests on the one `LLM`."""

import functools
import threading
from dataclasses import dataclass, field

from trtstack.executor import QueueFullError
from trtstack.llm import LLM, Job, RequestError, Update
from trtstack.triton.link import Link, Message
from trtstack.triton.outputs import SequenceOutput
from trtstack.triton.requests import Row, read_row


@dataclass
class _Call:
    """One Triton request. It has a job for each row of its batch."""

    link: Link
    id: int
    request_id: str  # the client's own; it may be empty, or shared
    rows: list[Row] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    outputs: dict[tuple[int, int], SequenceOutput] = field(default_factory=dict)
    num_finished: int = 0
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True
        for job in self.jobs:
            job.cancel()


class Calls:
    """Each link has a thread in `serve`; results arrive on the LLM's own."""

    def __init__(self, llm: LLM, exclude_input: bool) -> None:
        self._llm = llm
        self._exclude_input = exclude_input
        self._lock = threading.Lock()
        self._running: dict[tuple[Link, int], _Call] = {}

    def serve(self, link: Link) -> None:
        """Returns once the link has ended, and cancels what came over it."""
        for message in link.receive():
            if "rows" in message:
                self._start(_Call(link, message["call"], message["request_id"]), message["rows"])
            elif call := self._running.get((link, message["call"])):
                call.cancel()
        for call in self._snapshot():
            if call.link is link:
                call.cancel()

    def _start(self, call: _Call, rows: list[Message]) -> None:
        with self._lock:
            self._running[call.link, call.id] = call
        try:
            if any(row.get("stop") for row in rows):
                self._stop(call)
                return
            call.rows = [read_row(row, self._llm, self._exclude_input) for row in rows]
            for index, row in enumerate(call.rows):
                receive = functools.partial(self._receive, call, index)
                call.jobs.append(self._llm.submit(row.request, receive, text=row.text))
            if call.cancelled:  # while its rows were being submitted
                call.cancel()
        except ValueError as error:
            self._fail(call, str(error), "INVALID_ARG")
        except QueueFullError as error:
            self._fail(call, str(error), "UNAVAILABLE")
        except Exception as error:  # it fails alone: every other request depends on this thread
            self._fail(call, repr(error), "INTERNAL")

    def _stop(self, stopper: _Call) -> None:
        if not stopper.request_id:
            raise ValueError("a request with `stop` needs the id of the request that it stops")
        for call in self._snapshot():
            if call.request_id == stopper.request_id:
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
                call.link.send({"call": call.id, "final": True, **message})

    def _snapshot(self) -> list[_Call]:
        with self._lock:
            return list(self._running.values())
