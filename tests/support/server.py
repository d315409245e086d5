"""A real `trtstack serve` process on a free loopback port."""

import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

MODEL = "model"  # the served name
_TIMEOUT = 120


class Server:
    """`with Server(engine, "--flag", value, ...) as server`. It has one thread unless told more.

    With `wait=False` several can start at once: call `wait_until_ready` on each.
    """

    def __init__(self, engine, *options, env=None, wait=True, max_files=None):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed by __exit__)
        defaults = ["--port", 0, "--threads", 1, "--served-model-name", MODEL]
        arguments = ["serve", engine, *defaults, *options]
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in ("TRTSTACK_API_KEY", "TRTSTACK_KV_STORE")
        }
        program = "from trtstack.cli import main; main()"
        if max_files is not None:
            limit = f"import resource as r; r.setrlimit(r.RLIMIT_NOFILE, [{max_files}] * 2)"
            program = f"{limit}; {program}"
        self.process = subprocess.Popen(
            [sys.executable, "-c", program, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=inherited | (env or {}),
        )
        self.http = httpx.Client(timeout=_TIMEOUT, trust_env=False)
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self):
        readable, _, _ = select.select([self.process.stdout], [], [], _TIMEOUT)
        found = readable and re.search(r"http://\S+:(\d+)$", self.process.stdout.readline())
        if not found:
            self.kill()
            raise RuntimeError(f"the server did not start:\n{self.log()}")
        self.url, self.port = found[0], int(found[1])
        self.http.base_url = self.url

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        try:
            self.stop()
        finally:
            self.kill()
            self.process.stdout.close()
            self._log.close()

    def stop(self):
        """Drains, and returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(_TIMEOUT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def client(self, api_key="none"):
        """The official client."""
        import openai

        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=http
        )

    def anthropic(self, api_key="none", **options):
        """Anthropic's official client."""
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key=api_key, max_retries=0, http_client=http, **options
        )

    def complete(self, prompt, **fields):
        """The JSON of a greedy /v1/completions reply, which must succeed."""
        body = {"model": MODEL, "prompt": prompt, "temperature": 0, **fields}
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, name, **labels):
        """The sum of `trtstack_<name>` over the samples with these labels; 0 if there are none."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"trtstack_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for_metric(self, name, value, **labels):
        deadline = time.monotonic() + _TIMEOUT
        while (seen := self.metric(name, **labels)) != value:
            assert time.monotonic() < deadline, f"{name} stays at {seen}, not {value}"
            time.sleep(0.02)
