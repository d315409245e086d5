"""The capped `trtstack serve` process that request_harm.py measures, and a plain client of it."""

import contextlib
import http.client
import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

ADDRESS_SPACE, FILES = 4 * 10**9, 1024
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
KEY = "key"  # clients always send it; only some rows' servers ask for it
_TIMEOUT = 120


class Failure(Exception):
    pass


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Failure(fault)


def head(length: int) -> bytes:
    return (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length
    )


def status_of(connection: socket.socket) -> int:
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status


def _set_limits() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, FILES))


class Server:
    def __init__(self, engine: Path, options: Sequence[str]) -> None:
        self.is_stopping = False
        self._connections: list[socket.socket] = []
        self._cpu_seconds = self._peak_megabytes = 0.0
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed by __exit__)
        command = [sys.executable, "-m", "trtstack", "serve", str(engine), "--port", "0"]
        self.process = subprocess.Popen(
            [*command, "--threads", "1", *options],
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={name: text for name, text in os.environ.items() if "TRTSTACK" not in name},
            preexec_fn=_set_limits,
        )
        assert self.process.stdout is not None
        if not (ready := self.process.stdout.readline()):
            sys.exit(f"the server did not start: {self.log()}")
        self._address = ("127.0.0.1", int(ready.rpartition(b":")[2]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.process, self._log:
            self.process.kill()

    def warm_up(self) -> float:
        """Loads what the first request of each kind loads. Returns the peak memory so far."""
        self.ask_a_little()
        chat = {"messages": [{"role": "user", "content": "Hi"}], "guided_regex": "a"}
        self.post(CHAT, chat, expect=200)
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")  # resets the peak
        return self.peak_megabytes()

    def ask_a_little(self) -> None:
        self.post(COMPLETIONS, {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}, expect=200)

    def post(
        self,
        path: str,
        body: bytes | Mapping[str, Any] | None,
        *,
        expect: int,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """Reads the whole reply, and returns its first megabyte. With no body it is a GET."""
        content = json.dumps(body).encode() if isinstance(body, Mapping) else body
        sent = {"Authorization": f"Bearer {KEY}", **(headers or {})}
        with contextlib.closing(http.client.HTTPConnection(*self._address, _TIMEOUT)) as client:
            client.request("GET" if body is None else "POST", path, content, sent)
            response = client.getresponse()
            start = response.read(1 << 20)
            while response.read(1 << 20):
                pass
        require(response.status == expect, f"status {response.status}: {start[:160]!r}")
        return start

    def connect(self, data: bytes = b"") -> socket.socket:
        """A connection that has sent `data`, or as much of it as the server would take."""
        self._connections.append(connection := socket.create_connection(self._address, _TIMEOUT))
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        return connection

    def close_connections(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def metric(self, name: str) -> float:
        text = self.post("/metrics", None, expect=200).decode()
        return sum(map(float, re.findall(rf"^trtstack_{name}(?:{{.*}})? (\S+)$", text, re.M)))

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def cpu_seconds(self) -> float:
        """Like `peak_megabytes`, it keeps its last value once the process has ended."""
        with contextlib.suppress(FileNotFoundError):
            fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
            self._cpu_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        return self._cpu_seconds

    def peak_megabytes(self) -> float:
        with contextlib.suppress(FileNotFoundError):
            status = Path(f"/proc/{self.process.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s+(\d+)", status):
                self._peak_megabytes = int(found[1]) * 1024 / 1e6
        return self._peak_megabytes
