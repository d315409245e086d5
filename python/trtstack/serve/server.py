"""Runs the routes under uvicorn, until a signal has drained them."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable

import uvicorn

from trtstack.llm import LLM
from trtstack.serve.app import create_app
from trtstack.serve.service import Service
from trtstack.serve.settings import Settings

_KEEP_ALIVE_SECONDS = 120  # longer than routers keep an idle connection, so that they close it
_STALLED_READER_MS = 120_000
_TICKS_PER_POLL = 5  # a tick is 0.1 s
_SECONDS_FOR_LAST_WORDS = 2


def bind(host: str, port: int) -> socket.socket:
    """Claims the address without listening, so that a mistake shows before the engine loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_READER_MS)
        listener.bind(address)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host} port {port}: {error.strerror}; try another --host or --port"
        ) from None
    return listener


def serve(
    llm: LLM, settings: Settings, listener: socket.socket, on_ready: Callable[[str], object]
) -> None:
    """`on_ready` gets the server's URL once it accepts requests."""
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    server = _Server(Service(llm, settings), lambda: on_ready(url))
    # After draining, uvicorn raises the signal again, which must not kill us with the engine open.
    previous = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Server(uvicorn.Server):
    def __init__(self, service: Service, on_ready: Callable[[], object]) -> None:
        settings = service.settings
        config = uvicorn.Config(
            create_app(service),
            lifespan="off",
            ws="none",
            log_level="info" if settings.access_log else "warning",
            access_log=settings.access_log,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.drain_timeout + _SECONDS_FOR_LAST_WORDS,
        )
        super().__init__(config)
        self._service = service
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # a full collection would otherwise walk every imported module, mid-stream
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_POLL == 0:
            self._service.metrics.poll()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self._service.settings.drain_timeout, self._service.abort_all)
        await super().shutdown(sockets)
