"""Runs a page's commands and Python as they are written, in order, in the current folder.

Two things are substituted: the models in `stand_ins`, and each port, for a free one. A server runs
until another takes its port, or the page ends.
"""

import contextlib
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx

from cluster.services import Service, free_port

_SERVERS = ("trtstack serve ", "redis-server ", "vllm-router ")
_PROGRAMS = (*_SERVERS, "trtstack ", "curl ")
_SERVES_AT = "8000"  # `trtstack serve`'s default


def can_run(example):
    return example.is_python or example.text.startswith(_PROGRAMS)


class Reader:
    def __init__(self, trtstack, monkeypatch):
        self.trtstack, self.monkeypatch = trtstack, monkeypatch
        self.stand_ins = {}
        self.answers = []  # what `trtstack run` and Python printed
        self._servers = {}  # by the page's port
        self._variables = {}

    def close(self):
        for server in self._servers.values():
            server.kill()

    def follow(self, example):
        if example.is_python:
            self._run_python(self._substitute(example.text))
            return
        words = [self._substitute(word) for word in example.words]
        if example.text.startswith(_SERVERS):
            self._start(words)
        elif words[0] == "curl":
            assert "choices" in json.loads(subprocess.check_output(words))
        else:
            self._run_trtstack(words[1:])

    def _substitute(self, text):
        """An address must be that of a server which this page has started."""
        for name, stand_in in self.stand_ins.items():
            text = re.sub(rf"\b{re.escape(name)}\b", str(stand_in), text)
        assert not re.search(r"://(?!127\.0\.0\.1:\d)", text), text
        return re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda m: str(self._servers[m[0]].port), text)

    def _start(self, words):
        if "--port" not in words:
            words += ["--port", _SERVES_AT]
        server = Service()
        for at, flag in enumerate(words):
            if flag in ("--host", "--bind", "--prometheus-host"):
                assert words[at + 1] == "127.0.0.1", words
            elif flag == "--prometheus-port":
                words[at + 1] = str(free_port())
            elif flag == "--port":
                port, server.port = words[at + 1], free_port()
                words[at + 1] = str(server.port)
        installed = Path(sys.executable).with_name(words[0])
        server.command = [installed if installed.exists() else words[0], *words[1:]]
        if port in self._servers:
            self._servers[port].kill()
        self._servers[port] = server
        server.start()
        if words[0] != "redis-server":
            url = f"http://127.0.0.1:{server.port}/v1/completions"
            body = {"prompt": "Hi", "max_tokens": 2}
            reply = httpx.post(url, json=body, timeout=120, trust_env=False)
            assert reply.status_code == 200, (shlex.join(words), reply.text)

    def _run_python(self, source):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(source, self._variables)
        if "print(" in source:
            assert printed.getvalue().strip(), source
            self.answers.append(printed.getvalue())

    def _run_trtstack(self, words):
        self.monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"The sky is blue.")))
        status, out, err = self.trtstack(*words)
        assert status == 0 and out.strip(), (words, err)
        if words[0] == "run":
            self.answers.append(out)
