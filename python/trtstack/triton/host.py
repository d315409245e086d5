"""The model that owns the engine. It takes its requests from the fronts, not from clients."""

import contextlib
import json
import socket
import threading
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

from trtstack.llm import LLM
from trtstack.triton.calls import Calls
from trtstack.triton.link import Link, address_of
from trtstack.triton.metrics import Metrics
from trtstack.triton.settings import Settings
from trtstack.triton.tensors import PUBLIC_MODELS

_METRICS_PERIOD = 0.1  # seconds
_METRICS_MODEL = "tensorrt_llm"  # the label that dashboards look for


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        settings = Settings.read(
            {name: entry["string_value"] for name, entry in parameters.items()}
        )
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(address_of(args["model_repository"]))
        except OSError:
            raise RuntimeError(
                f"{args['model_name']} is loaded already. It has one instance: unload it first"
            ) from None
        engine = Path(args["model_repository"], args["model_version"], settings.engine_dir)
        self._llm = LLM(engine, **settings.runtime.llm_keywords())
        self._calls = Calls(self._llm, settings)
        self._metrics = Metrics(_METRICS_MODEL, args["model_version"])
        self._links: dict[Link, threading.Thread] = {}
        self._unloading = threading.Event()
        self._listener.listen()
        self._threads = [threading.Thread(target=job) for job in (self._accept, self._report)]
        for thread in self._threads:
            thread.start()

    def execute(self, requests: list[Any]) -> list[Any]:
        reason = f"send requests to {', '.join(PUBLIC_MODELS)}"
        error = triton.TritonError(reason, triton.TritonError.UNSUPPORTED)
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
        self._metrics.close()

    def _accept(self) -> None:
        while not self._unloading.is_set():
            with contextlib.suppress(OSError):
                link = Link(self._listener.accept()[0])
                self._links[link] = threading.Thread(target=self._calls.serve, args=[link])
                self._links[link].start()

    def _report(self) -> None:
        while not self._unloading.wait(_METRICS_PERIOD):
            if steps := self._llm.get_stats():
                self._metrics.show(steps[-1])
