"""The model that owns the engine, on Triton's Python backend. Each `front` connects to it."""

import contextlib
import hashlib
import json
import os
import socket
import struct
import threading
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

from trtstack.triton.link import Link
from trtstack.triton.tensors import TOKEN_MODEL

_CREDENTIALS = struct.Struct("3i")  # process, user, group


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        from trtstack.llm import LLM  # here, since each front imports this module
        from trtstack.triton.calls import Calls
        from trtstack.triton.settings import Settings

        triton.Logger.log_warn(
            "Triton's health, statistics and shutdown do not follow the work of models on its "
            "Python backend: run `trtstack triton` again"
        )
        settings = Settings.read(parameters_of(args))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(_address_of(args["model_repository"]))
        engine = Path(args["model_repository"], args["model_version"], settings.engine_dir)
        self._llm = LLM(engine, **settings.runtime.llm_keywords())
        self._calls = Calls(self._llm, settings)
        # The last keeps its gauges apart from those of a successor on our own backend.
        self._labels = {"model": TOKEN_MODEL, "version": args["model_version"], "backend": "python"}
        self._links: dict[Link, threading.Thread] = {}
        self._unloading = threading.Event()
        self._listener.listen()
        self._threads = [threading.Thread(target=job) for job in (self._accept, self._report)]
        for thread in self._threads:
            thread.start()

    def execute(self, requests: list[Any]) -> list[Any]:
        error = triton.TritonError("this model takes no requests", triton.TritonError.UNSUPPORTED)
        return [triton.InferenceResponse(error=error) for _ in requests]

    def finalize(self) -> None:
        self._unloading.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._listener.close()
        for link, thread in self._links.items():
            link.close()
            thread.join()
        self._calls.close()
        self._llm.close()

    def _accept(self) -> None:
        while not self._unloading.is_set():
            with contextlib.suppress(OSError):
                link = _own_link(self._listener.accept()[0])
                self._links[link] = threading.Thread(target=self._calls.serve, args=[link])
                self._links[link].start()

    def _report(self) -> None:
        from trtstack.triton.metrics import PERIOD, readings

        families: dict[str, Any] = {}
        gauges: dict[tuple[str, str], Any] = {}
        while not self._unloading.wait(PERIOD):
            for step in self._llm.get_stats()[-1:]:
                for name, text, label, kind, value in readings(step):
                    if name not in families:
                        families[name] = triton.MetricFamily(name, text, triton.MetricFamily.GAUGE)
                    if (name, kind) not in gauges:
                        gauges[name, kind] = families[name].Metric(self._labels | {label: kind})
                    gauges[name, kind].set(value)
        gauges.clear()  # Triton wants them gone before their families


def parameters_of(args: dict[str, str]) -> dict[str, Any]:
    parameters = json.loads(args["model_config"])["parameters"]
    return {name: entry["string_value"] for name, entry in parameters.items()}


def connect(model_folder: str) -> Link:
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.connect(_address_of(model_folder))
    except OSError:
        peer.close()
        raise
    return _own_link(peer)


def _address_of(model_folder: str) -> str:
    """In Linux's abstract namespace, and the same for the models of one server and repository."""
    repository = hashlib.sha256(os.fsencode(Path(model_folder).absolute().parent)).hexdigest()
    return f"\0trtstack-triton-{os.getppid()}-{repository[:16]}"


def _own_link(peer: socket.socket) -> Link:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():  # an abstract socket has no mode
        peer.close()
        raise PermissionError("the other end belongs to another user")
    return Link(peer)
