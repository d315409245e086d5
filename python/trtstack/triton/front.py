"""A public model on Triton's Python backend. It relays its requests to `host`."""

import itertools
import json
import sys
import threading
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from trtstack.triton import arrays
from trtstack.triton.host import connect, parameters_of
from trtstack.triton.link import Code, Link
from trtstack.triton.tensors import HOST_MODEL

_CANCELLATION_PERIOD = 0.1  # seconds
_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        _check_numpy()
        config, model = json.loads(args["model_config"]), parameters_of(args)
        model["decoupled"] = triton.using_decoupled_model_transaction_policy(config)
        model["num_outputs"] = len(config["output"])
        self._model = json.dumps(model).encode()
        self._folder = args["model_repository"]
        self._ids = itertools.count()
        self._lock = threading.Lock()  # over the link and the senders
        self._link: Link | None = None
        self._senders: dict[bytes, Any] = {}
        self._unloading = threading.Event()
        self._threads = [threading.Thread(target=self._watch_for_cancellations)]
        self._threads[0].start()

    def execute(self, requests: list[Any]) -> None:
        """Returns at once, even when not decoupled, so that requests batch in flight."""
        for request in requests:
            try:
                self._relay(request)
            except OSError:
                _fail(request.get_response_sender(), f"the model {HOST_MODEL} is not loaded")

    def finalize(self) -> None:
        self._unloading.set()
        if (link := self._link) is not None:
            link.close()
        for thread in self._threads:
            thread.join()

    def _relay(self, request: Any) -> None:
        parts = [request.request_id().encode(), " ".join(request.requested_output_names()).encode()]
        for tensor in request.inputs():
            array = tensor.as_numpy()
            parts += tensor.name().encode(), arrays.pack_shape(array.shape), arrays.pack(array)
        with self._lock:
            if self._link is None:
                self._link = connect(self._folder)
                self._threads.append(threading.Thread(target=self._read, args=[self._link]))
                self._threads[-1].start()
            self._senders[call := b"%d" % next(self._ids)] = request.get_response_sender()
            self._link.send(b"request", call, self._model, *parts)

    def _read(self, link: Link) -> None:
        for kind, call, *parts in link.receive():
            with self._lock:
                is_last = kind != b"response"
                sender = self._senders.pop(call, None) if is_last else self._senders.get(call)
            if sender is not None and kind == b"error":
                _fail(sender, parts[1].decode(), Code(int(parts[0])))
            elif sender is not None:
                tensors = [_tensor(*parts[at : at + 4]) for at in range(0, len(parts), 4)]
                sender.send(triton.InferenceResponse(tensors), flags=_FINAL * (kind == b"final"))
        with self._lock:
            orphans, self._senders, self._link = self._senders, {}, None
        for sender in orphans.values():
            _fail(sender, "the model was unloaded")

    def _watch_for_cancellations(self) -> None:
        while not self._unloading.wait(_CANCELLATION_PERIOD):
            for call in list(self._senders):
                with self._lock:  # a sender must not be asked once it has sent its last response
                    sender = self._senders.get(call)
                    if sender and self._link and sender.is_cancelled():
                        self._link.send(b"cancel", call)


def _check_numpy() -> None:
    """A backend built for NumPy 1 misreads the arrays of NumPy 2, and dies of a request."""
    triton.Tensor("probe", np.zeros(1, np.int32))  # only such a backend now imports numpy.core
    if not np.__version__.startswith("1.") and "numpy.core.multiarray" in sys.modules:
        raise RuntimeError(
            f"this Triton's Python backend misreads the arrays of NumPy {np.__version__}: "
            "run `trtstack triton` again, for models that do not need it, or install 'numpy<2'"
        )


def _tensor(name: bytes, dtype: bytes, shape: bytes, data: bytes) -> Any:
    array = arrays.unpack(
        dtype.decode().replace("BYTES", "STRING"), arrays.unpack_shape(shape), data
    )
    return triton.Tensor(name.decode(), array.copy())


def _fail(sender: Any, reason: str, code: Code = Code.UNAVAILABLE) -> None:
    error = triton.TritonError(reason, getattr(triton.TritonError, code.name))
    sender.send(triton.InferenceResponse(error=error), flags=_FINAL)
