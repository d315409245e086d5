"""A real Triton server on loopback, and short ways to ask it things."""

import contextlib
import io
import queue
import re
import shlex
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from trtstack.cli import main

BIN = Path(__file__).parents[2] / "build" / "triton" / "bin"  # scripts/triton-env makes it
EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")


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
        tensors = {tensor["name"]: tensor for tensor in declared}
        for name, values in rows.items():
            dtype, rank = tensors[name]["datatype"], len(tensors[name]["shape"])
            array = np.array(values, triton_to_np_dtype(dtype))
            array = array[:, None] if array.ndim < rank else array
            array = array[0] if array.ndim > rank else array  # it has no axis for the batch
            yield grpc.InferInput(name, array.shape, dtype).set_data_from_numpy(array)

    def unary(self, model, outputs=None, **fields):
        """The response to a unary gRPC call of one row."""
        with grpc.InferenceServerClient(self.grpc_address) as client:
            return client.infer(
                model, list(self.inputs(model, one_row(fields))), outputs=named(outputs)
            )

    def control(self, action, model):
        return self.http.post(f"/v2/repository/models/{model}/{action}")

    def is_ready(self, model=None):
        return self.http.get(
            f"/v2/models/{model}/ready" if model else "/v2/health/ready"
        ).is_success

    def workers(self, executor="trtstack_executor"):
        """The id of every process that has run it, oldest first."""
        found = re.findall(rf"\b{executor} runs in process (\d+)", self.log.read_text())
        return list(map(int, found))

    @contextlib.contextmanager
    def stream(self):
        with grpc.InferenceServerClient(self.grpc_address) as client:
            try:
                yield Stream(self, client)
            except InferenceServerException:  # Triton 2.51 may leak a call cancelled as it ends
                raise
            except BaseException:  # or the test would wait for its endless requests
                client.stop_stream(cancel_requests=True)
                raise

    def infer(self, model, **fields):
        """Every response to a request of one row, over a gRPC stream."""
        with self.stream() as stream:
            stream.send(model, **fields)
            return stream.responses()

    def metric(self, label, model="tensorrt_llm"):
        """The sum of the lines that hold `label`; None if there is none."""
        lines = httpx.get(self.metrics_url).text.splitlines()
        found = [line for line in lines if label in line and f'model="{model}"' in line]
        return sum(float(line.split()[-1]) for line in found) if found else None

    def await_metric(self, label, expected, model="tensorrt_llm"):
        deadline = time.monotonic() + 30
        while (value := self.metric(label, model)) != expected:
            assert time.monotonic() < deadline, f"{label} stays at {value}"
            time.sleep(0.02)


class Stream:
    def __init__(self, server, client):
        self.client, self._server, self._events = client, server, queue.SimpleQueue()
        client.start_stream(lambda result, error: self._events.put(error or result))

    def send(self, model, request_id="", **fields):
        self.send_rows(model, one_row(fields), request_id)

    def send_rows(self, model, rows, request_id="", outputs=None):
        inputs = list(self._server.inputs(model, rows))
        self.client.async_stream_infer(
            model,
            inputs,
            outputs=named(outputs),
            request_id=request_id,
            enable_empty_final_response=True,
        )

    def next(self):
        if isinstance(event := self._events.get(timeout=60), Exception):
            raise event
        return event

    def received(self):
        return [self.next() for _ in range(self._events.qsize())]

    def responses(self, num_requests=1):
        results = []
        while num_requests:
            results.append(self.next())
            num_requests -= (
                results[-1].get_response().parameters["triton_final_response"].bool_param
            )
        return results


def one_row(fields):
    return {name: [value] for name, value in fields.items()}


def named(outputs):
    return outputs and list(map(grpc.InferRequestedOutput, outputs))


def text_of(results):
    return "".join(result.as_numpy("text_output")[0].decode() for result in results)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def export(engine, repository, *flags):
    """Returns the command that `trtstack triton` printed."""
    with contextlib.redirect_stdout(io.StringIO()) as command, pytest.raises(SystemExit) as end:
        main(list(map(str, ["triton", engine, "-o", repository, "--threads", 1, *flags])))
    assert end.value.code == 0
    return command.getvalue()


@contextlib.contextmanager
def running(command, log, *flags):
    """`command` is what `trtstack triton` printed."""
    if not (BIN / "tritonserver").exists():
        pytest.skip("Triton is not installed: on x86-64, run scripts/triton-env build/triton")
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
    deadline = time.monotonic() + 120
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
