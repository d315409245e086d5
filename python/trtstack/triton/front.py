"""A public model: relays requests to the host, and its answers to Triton."""

import itertools
import json
import sys
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from trtstack.triton.limits import MAX_BYTES
from trtstack.triton.link import Link, Message, address_of, connect
from trtstack.triton.responses import to_arrays
from trtstack.triton.tensors import HOST_MODEL, PUBLIC_MODELS, Tensor

_CANCELLATION_PERIOD = 0.1  # seconds
_BYTES_OF_A_STRING = 128  # beyond its own: about as much work as that much text
_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


@dataclass
class _Call:
    sender: Any
    outputs: list[Tensor]
    response_per_sequence: bool
    stream: bool = False
    pad_id: int = -1


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        _check_numpy()
        config = json.loads(args["model_config"])
        parameters = {name: entry["string_value"] for name, entry in config["parameters"].items()}
        self._signature = PUBLIC_MODELS[parameters["interface"]]
        self._response_per_sequence = parameters.get("response_per_sequence") == "true"
        self._inputs = {tensor.name: tensor for tensor in self._signature.inputs}
        self._decoupled = triton.using_decoupled_model_transaction_policy(config)
        self._address = address_of(args["model_repository"])
        self._ids = itertools.count()
        self._lock = threading.Lock()  # over the link and the calls
        self._link: Link | None = None
        self._reader: threading.Thread | None = None
        self._calls: dict[int, _Call] = {}
        self._unloading = threading.Event()
        self._watcher = threading.Thread(target=self._watch_for_cancellations)
        self._watcher.start()

    def execute(self, requests: list[Any]) -> None:
        """Returns at once, even when not decoupled, so that requests batch in flight."""
        for request in requests:
            wanted = request.requested_output_names()
            outputs = [tensor for tensor in self._signature.outputs if tensor.name in wanted]
            call = _Call(request.get_response_sender(), outputs, self._response_per_sequence)
            try:
                self._relay(request, call)
            except ValueError as error:
                _fail(call, str(error), "INVALID_ARG")
            except OSError:
                _fail(call, f"the model {HOST_MODEL} is not loaded", "UNAVAILABLE")

    def finalize(self) -> None:
        self._unloading.set()
        self._watcher.join()
        if (link := self._link) is not None:
            link.close()
        if self._reader is not None:
            self._reader.join()

    def _relay(self, request: Any, call: _Call) -> None:
        rows, size = self._read_rows(request)
        call.stream = rows[0].get("stream", False)
        call.pad_id = rows[0].get("pad_id", call.pad_id)
        if any(row.get("stream", False) != call.stream for row in rows):
            raise ValueError("the rows of one request must all stream, or none")
        if call.stream and not self._decoupled:
            raise ValueError("this repository was written with --no-decoupled, so it cannot stream")
        with self._lock:
            if self._link is None:
                self._link = connect(self._address)
                self._reader = threading.Thread(target=self._read, args=[self._link])
                self._reader.start()
            self._calls[call_id := next(self._ids)] = call
            names = {"call": call_id, "request_id": request.request_id()}
            self._link.send({**names, "rows": rows, "size": size})

    def _read_rows(self, request: Any) -> tuple[list[Message], int]:
        """And their size. Text stays bytes, and vectors arrays, so none of it is walked here."""
        columns: dict[str, list[Any]] = {}
        size = 0
        for given in request.inputs():
            tensor, array = self._inputs[given.name()], given.as_numpy()
            if tensor.key in columns:
                raise ValueError(f"{tensor.key} is given under both its old and its new name")
            if tensor.most is not None and (entries := array.shape[-1]) > tensor.most:
                raise ValueError(f"{tensor.name} has {entries} entries; the limit is {tensor.most}")
            size += array.nbytes
            if tensor.dtype == "STRING":
                size += sum(map(len, array.flat)) + _BYTES_OF_A_STRING * array.size
            if size > MAX_BYTES:
                raise ValueError(
                    f"with {tensor.name}, the inputs pass the limit of {MAX_BYTES} bytes"
                )
            values = array[:, 0] if tensor.dims == (1,) else array
            is_vector = values.ndim > 1 and tensor.dtype != "STRING"
            # A copy, since the array's memory is Triton's.
            columns[tensor.key] = list(values.copy()) if is_vector else values.tolist()
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows], size

    def _read(self, link: Link) -> None:
        for message in link.receive():
            with self._lock:
                find = self._calls.pop if message["final"] else self._calls.get
                call = find(message["call"], None)
            if call is not None:
                _answer(call, message)
        with self._lock:
            orphans, self._calls, self._link = self._calls, {}, None
        for call in orphans.values():
            _fail(call, "the model was unloaded", "UNAVAILABLE")

    def _watch_for_cancellations(self) -> None:
        while not self._unloading.wait(_CANCELLATION_PERIOD):
            for call_id in list(self._calls):
                with self._lock:  # a sender must not be asked once it has sent its last response
                    call = self._calls.get(call_id)
                    if call and self._link and call.sender.is_cancelled():
                        self._link.send({"call": call_id, "cancel": True})


def _check_numpy() -> None:
    """A backend built for NumPy 1 misreads the arrays of NumPy 2, and dies of a request."""
    triton.Tensor("probe", np.zeros(1, np.int32))  # only such a backend now imports numpy.core
    if not np.__version__.startswith("1.") and "numpy.core.multiarray" in sys.modules:
        raise RuntimeError(
            f"this Triton's Python backend misreads the arrays of NumPy {np.__version__}: "
            "run `pip install 'numpy<2'` in its environment, or use a newer Triton"
        )


def _answer(call: _Call, message: Message) -> None:
    if "error" in message:
        _fail(call, message["error"], message["code"])
        return
    sequences = message["sequences"]  # a plain request's all come in its one message
    if call.response_per_sequence:
        while len(sequences) > 1:
            _respond(call, [sequences.pop(0)], 0)
    _respond(call, sequences, _FINAL if message["final"] else 0)


def _respond(call: _Call, sequences: list[Message], flags: int) -> None:
    arrays = to_arrays(sequences, call.outputs, call.pad_id) if sequences else {}
    tensors = [triton.Tensor(*entry) for entry in arrays.items()]
    call.sender.send(triton.InferenceResponse(tensors), flags=flags)


def _fail(call: _Call, reason: str, code: str) -> None:
    error = triton.TritonError(reason, getattr(triton.TritonError, code))
    call.sender.send(triton.InferenceResponse(error=error), flags=_FINAL)
