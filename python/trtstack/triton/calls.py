"""Runs Triton's requests on the one `LLM`."""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from trtstack.llm import LLM, Job, RequestError, Update
from trtstack.llm.pooling import PoolingModel
from trtstack.triton.delivery import Delivery, choose_delivery
from trtstack.triton.inputs import Inputs, read_inputs
from trtstack.triton.link import Code, Link
from trtstack.triton.outputs import SequenceOutput
from trtstack.triton.pooling import pooled_tensors, read_text
from trtstack.triton.processing import PROCESSORS, check_processing, stack_rows
from trtstack.triton.requests import Row, check_logits, count_sequences, read_row
from trtstack.triton.responses import stack_sequences
from trtstack.triton.settings import Settings
from trtstack.triton.tensors import POOLING_MODELS

_QUICK_BYTES = 16 << 10  # a request of no more is prepared at once, on its link's thread
_PREPARING_THREADS = 2


@dataclass
class _Call:
    """One Triton request. It has a job for each row of its batch."""

    link: Link
    id: bytes
    request_id: bytes  # the client's own; it may be empty, or shared
    salt: bytes = b""
    held: int = 0  # sequences, which count against the queue
    inputs: Inputs = field(init=False)
    delivery: Delivery = Delivery.TOGETHER
    rows: list[Row] = field(default_factory=list)
    jobs: list[Job | Future[bytes]] = field(default_factory=list)
    outputs: dict[tuple[int, int], SequenceOutput] = field(default_factory=dict)
    num_finished: int = 0
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True
        for job in self.jobs:
            job.cancel()

    def tensors_of(self, *outputs: SequenceOutput) -> list[bytes]:
        pad_id = self.rows[0].fields.get("pad_id", -1)
        return stack_sequences([output.take() for output in outputs], self.inputs.outputs, pad_id)


class _QueueFullError(Exception):
    pass


class Calls:
    """Each link has a thread in `serve`; results arrive on the LLM's own."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.capacity = llm.limits.max_batch_size + settings.max_queue_size
        self._llm = llm
        self._exclude_input = settings.exclude_input_in_output
        self._most_rows = (
            settings.runtime.max_batch_size or llm.engine.config["build_config"]["max_batch_size"]
        )
        self._lock = threading.Lock()
        self._running: dict[tuple[Link, bytes], _Call] = {}
        self._held = 0
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "trtstack-prepare")

    def serve(self, link: Link) -> None:
        """Returns once the link has ended, and cancels what came over it."""
        for kind, call_id, *rest in link.receive():
            if kind == b"request":
                parameters, request_id, outputs, *tensors = rest
                call = _Call(link, call_id, request_id)
                with self._lock:
                    self._running[link, call_id] = call
                self._advance(call, self._start(call, parameters, outputs, tensors))
            elif running := self._running.get((link, call_id)):
                running.cancel()
        for call in self._snapshot():
            if call.link is link:
                call.cancel()

    def await_the_executor(self) -> bool:
        return any(call.jobs for call in self._snapshot())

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
            self._end(call, b"final")
            call.cancel()
        except ValueError as error:
            self._fail(call, str(error), Code.INVALID_ARG)
        except _QueueFullError as error:
            self._fail(call, str(error), Code.UNAVAILABLE)
        except BaseException as error:  # it fails alone, even by a panic of the tokenizer's
            self._fail(call, repr(error), Code.INTERNAL)

    def _start(
        self, call: _Call, parameters: bytes, outputs: bytes, tensors: list[bytes]
    ) -> Iterator[bool]:
        """A large request gives way before each row, so that it holds up no other."""
        call.inputs = inputs = read_inputs(parameters, outputs, tensors, self._most_rows)
        call.salt = inputs.rows[0].get("cache_salt", b"")
        if any(row.get("stop") for row in inputs.rows):
            self._stop(call)
            return
        is_quick = inputs.size <= _QUICK_BYTES
        self._admit(call, count_sequences(inputs.rows))
        task = inputs.model.interface if inputs.model.interface in POOLING_MODELS else "generate"
        if task != self._llm.engine.task:  # the model is left from another engine
            raise ValueError(f"the engine can {self._llm.engine.task}, but not {task}")
        if self._llm.pooling is not None:
            yield from self._pool(call, self._llm.pooling, is_quick)
            return
        if process := PROCESSORS.get(inputs.model.interface):
            check_processing(inputs, self._llm.limits.vocab_size)
            results = []
            for fields in inputs.rows:
                yield is_quick
                results.append(process(fields, self._llm))
            self._end(call, b"final", *stack_rows(results, inputs))
            return
        call.delivery = choose_delivery(inputs, call.held)
        for fields in inputs.rows:
            yield is_quick
            call.rows.append(read_row(fields, inputs.model, self._llm, self._exclude_input))
        check_logits(call.rows, self._llm.limits)
        for index, row in enumerate(call.rows):
            yield is_quick
            receive = functools.partial(self._receive, call, index)
            call.jobs.append(self._llm.submit(row.request, receive, text=row.text))

    def _pool(self, call: _Call, model: PoolingModel, is_quick: bool) -> Iterator[bool]:
        texts = []
        for index, fields in enumerate(call.inputs.rows):
            yield is_quick
            texts.append(read_text(fields, call.inputs, model, index))

        def answer(future: Future[bytes]) -> None:
            if future.cancelled():
                return self._end(call, b"final")
            try:
                self._end(
                    call, b"final", *pooled_tensors(future.result(), texts, call.inputs, model)
                )
            except Exception as error:  # the client must not wait for ever
                self._fail(call, str(error), Code.INTERNAL)

        call.jobs.append(future := model.submit(texts))
        future.add_done_callback(answer)

    def _admit(self, call: _Call, sequences: int) -> None:
        with self._lock:
            if self._held and self._held + sequences > self.capacity:
                raise _QueueFullError(
                    f"the queue is full: {self._held} of {self.capacity} sequences are held. "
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
        self._end(stopper, b"final")

    def _receive(self, call: _Call, index: int, event: Update | RequestError) -> None:
        if isinstance(event, RequestError):
            self._fail(call, str(event), Code.INVALID_ARG if event.refused else Code.INTERNAL)
            return
        try:
            self._deliver(call, index, event)
        except Exception as error:  # out of memory, say: the client must not wait for ever
            self._fail(call, repr(error), Code.INTERNAL)

    def _deliver(self, call: _Call, index: int, update: Update) -> None:
        key = index, update.result.sequence_index
        if (output := call.outputs.get(key)) is None:
            output = call.outputs[key] = SequenceOutput(call.rows[index], index)
        output.add(update)
        call.num_finished += update.finished
        ready = [output]
        if call.delivery is Delivery.BY_ROW and update.finished:
            ready = [beam for (row, _), beam in call.outputs.items() if row == index]
        if call.num_finished == len(call.rows):
            last = call.outputs.values() if call.delivery is Delivery.TOGETHER else ready
            self._end(call, b"final", *call.tensors_of(*last))
        elif (
            call.delivery is Delivery.BY_STEP
            or (call.delivery is Delivery.BY_SEQUENCE and update.finish_reason)
            or (call.delivery is Delivery.BY_ROW and update.finished)
        ):
            call.link.send(b"response", call.id, *call.tensors_of(*ready))

    def _fail(self, call: _Call, reason: str, code: Code) -> None:
        self._end(call, b"error", b"%d" % code, reason.encode(errors="replace"))
        call.cancel()

    def _end(self, call: _Call, kind: bytes, *parts: bytes) -> None:
        with self._lock:
            if self._running.pop((call.link, call.id), None) is None:
                return
            self._held -= call.held
        call.link.send(kind, call.id, *parts)

    def _snapshot(self) -> list[_Call]:
        with self._lock:
            return list(self._running.values())
