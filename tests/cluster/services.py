"""Real Redis servers and routers on free loopback ports."""

import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import redis

from support.server import MODEL

# Runs a command in a network namespace that has only loopback.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Service:
    """A process that is ready once it listens on `self.port`."""

    def start(self):
        with tempfile.TemporaryFile("w+") as log:
            self.process = subprocess.Popen(list(map(str, self.command)), stdout=log, stderr=log)
            wait_until(lambda: self.process.poll() is not None or is_listening(self.port))
            log.seek(0)
            assert self.process.poll() is None, log.read()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class Redis(Service):
    """With `tls`, a certificate and its key, it speaks only TLS and wants that of clients too."""

    def __init__(self, *options, tls=None):
        assert shutil.which("redis-server"), "these tests need Debian's redis-server"
        self.port = free_port()
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"
        self.command = ["redis-server", "--bind", "127.0.0.1", "--save", "", *options]
        self.command += ["--port", 0 if tls else self.port]
        files = {}
        if tls:
            certificate, key = map(str, tls)
            self.command += ["--tls-port", self.port, "--tls-cluster", "yes", "--tls-key-file", key]
            self.command += ["--tls-cert-file", certificate, "--tls-ca-cert-file", certificate]
            files = {"ssl_ca_certs": certificate, "ssl_certfile": certificate, "ssl_keyfile": key}
        self.client = redis.Redis("127.0.0.1", self.port, ssl=bool(tls), **files)


@contextlib.contextmanager
def redis_cluster(folder, *options, tls=None):
    """Three nodes, each with a third of the slots."""
    with contextlib.ExitStack() as stack:
        nodes = []
        for index in range(3):
            bus = free_port()
            flags = ["--cluster-enabled", "yes", "--cluster-port", bus]
            flags += ["--cluster-config-file", folder / f"node{index}.conf"]
            node = stack.enter_context(Redis(*flags, *options, tls=tls))
            first, end = (16384 * third // 3 for third in (index, index + 1))
            node.client.cluster("ADDSLOTSRANGE", first, end - 1)
            for other in nodes:
                other.client.cluster("MEET", "127.0.0.1", node.port, bus)
            nodes.append(node)
        wait_until(lambda: all(n.client.cluster("INFO")["cluster_state"] == "ok" for n in nodes))
        yield nodes


class Router(Service):
    def __init__(self, *options):
        self.port = free_port()
        self.command = [Path(sys.executable).with_name("vllm-router"), *options]
        self.command += ["--host", "127.0.0.1", "--port", self.port]
        self.command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        self.command += ["--worker-startup-check-interval", 1]

    def _request(self, **fields):
        url = f"http://127.0.0.1:{self.port}/v1/completions"
        body = {"model": MODEL, "temperature": 0, **fields}
        return {"method": "POST", "url": url, "json": body, "timeout": 120, "trust_env": False}

    def complete(self, prompt, **fields):
        response = httpx.request(**self._request(prompt=prompt, **fields))
        assert response.status_code == 200, response.text
        return response.json()

    @contextlib.contextmanager
    def stream(self, **fields):
        """Gives the reply's lines once it has begun, and hangs up at the end."""
        with httpx.stream(**self._request(stream=True, **fields)) as response:
            assert response.status_code == 200, response.read()
            yield response.iter_lines()


class StallingRelay:
    """Passes bytes to a server and back, until a client has sent `limit` of them."""

    def __init__(self, server_port, limit):
        self.stalled = threading.Event()
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.port = self._sockets[0].getsockname()[1]
        threading.Thread(target=self._accept, args=(server_port, limit), daemon=True).start()

    def _accept(self, server_port, limit):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._sockets[0].accept()
                server = socket.create_connection(("127.0.0.1", server_port))
                self._sockets += [client, server]
                for route in ((client, server, limit), (server, client, 2**40)):
                    threading.Thread(target=self._pass, args=route, daemon=True).start()

    def _pass(self, source, destination, limit):
        with contextlib.suppress(OSError):
            while limit > 0 and (data := source.recv(min(limit, 65536))):
                destination.sendall(data)
                limit -= len(data)
        if limit == 0:
            self.stalled.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
