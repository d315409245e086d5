"""A real Triton server on loopback, and short ways to ask it things."""

import contextlib
import queue
import re
import shlex
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import triton_to_np_dtype

BIN = Path(sys.executable).parent  # of the environment that scripts/triton-env made


@dataclass
class Triton:
    process: subprocess.Popen
    http: httpx.Client
    grpc_address: str
    metrics_url: str
    log: Path

    def generate(self, model="ensemble", **fields):
        return self.http.post(f"/v2/models/{model}/generate", json=fields)

    def inputs(self, model, rows):
        """`rows` maps each input's name to a list with a value for each row of the batch."""
        declared = self.http.get(f"/v2/models/{model}").json()["inputs"]
        types = {tensor["name"]: tensor["datatype"] for tensor in declared}
        for name, values in rows.items():
            array = np.array(values, triton_to_np_dtype(types[name]))
            array = array[:, None] if array.ndim == 1 else array
            yield grpc.InferInput(name, array.shape, types[name]).set_data_from_numpy(array)

    @contextlib.contextmanager
    def stream(self):
        with grpc.InferenceServerClient(self.grpc_address) as client:
            try:
                yield Stream(self, client)
            except AssertionError:  # or the test would wait for its endless requests
                client.stop_stream(cancel_requests=True)
                raise

    def infer(self, model, **fields):
        """Every response to a request of one row, over a gRPC stream."""
        with self.stream() as stream:
            stream.send(model, **fields)
            return stream.responses()

    def metric(self, label):
        found = re.search(
            rf"^nv_trt_llm_\S*{label}\S* (\S+)$", httpx.get(self.metrics_url).text, re.M
        )
        return found and float(found[1])

    def await_metric(self, label, expected):
        deadline = time.monotonic() + 30
        while (value := self.metric(label)) != expected:
            assert time.monotonic() < deadline, f"{label} stays at {value}"
            time.sleep(0.02)


class Stream:
    def __init__(self, server, client):
        self.client, self._server, self._events = client, server, queue.SimpleQueue()
        client.start_stream(lambda result, error: self._events.put(error or result))

    def send(self, model, request_id="", **fields):
        self.send_rows(model, {name: [value] for name, value in fields.items()}, request_id)

    def send_rows(self, model, rows, request_id=""):
        inputs = list(self._server.inputs(model, rows))
        self.client.async_stream_infer(
            model, inputs, request_id=request_id, enable_empty_final_response=True
        )

    def next(self):
        if isinstance(event := self._events.get(timeout=60), Exception):
            raise event
        return event

    def responses(self, num_requests=1):
        results = []
        while num_requests:
            results.append(self.next())
            num_requests -= (
                results[-1].get_response().parameters["triton_final_response"].bool_param
            )
        return results


@contextlib.contextmanager
def running(command, log, *flags):
    """`command` is what `trtstack triton` printed."""
    program, *arguments = shlex.split(command)
    ports = dict(zip(("http", "grpc", "metrics"), _free_ports(3), strict=True))
    arguments += [f"--{service}-port={port}" for service, port in ports.items()]
    with log.open("w") as file:
        process = subprocess.Popen([BIN / program, *arguments, *flags], stdout=file, stderr=file)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{ports['http']}", timeout=60) as http:
            metrics_url = f"http://127.0.0.1:{ports['metrics']}/metrics"
            server = Triton(process, http, f"127.0.0.1:{ports['grpc']}", metrics_url, log)
            _await_ready(server)
            yield server
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def _await_ready(server):
    deadline = time.monotonic() + 60
    while True:
        assert server.process.poll() is None and time.monotonic() < deadline, server.log.read_text()
        with contextlib.suppress(httpx.TransportError):
            if server.http.get("/v2/health/ready").is_success and httpx.get(server.metrics_url):
                return
        time.sleep(0.05)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]
