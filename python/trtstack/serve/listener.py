"""Runs the routes under uvicorn, until a signal has drained them."""

import asyncio
import contextlib
import functools
import gc
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence

import uvicorn

from trtstack.llm import LLM
from trtstack.serve.routes import create_app
from trtstack.serve.settings import MAX_HEADER_BYTES, Settings
from trtstack.serve.state import ServerState
from trtstack.serve.transport.connections import Connection, Connections, raise_file_limit
from trtstack.serve.watch.logs import logging_to_stderr
from trtstack.serve.watch.requests import Record, Watched, log_request

_KEEP_ALIVE_SECONDS = 120  # longer than routers keep an idle connection, so that they close it
_STALLED_READER_MS = 120_000
_TICKS_PER_POLL = 5  # a tick is 0.1 s
_SECONDS_FOR_LAST_WORDS = 0.5
# The event loop waits this long for a worker thread each time that it wakes; Python's is 5 ms.
_SWITCH_SECONDS = 0.0005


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
    llms: Mapping[str, LLM],
    settings: Settings,
    listener: socket.socket,
    on_ready: Callable[[str], object],
) -> None:
    """`llms` are by name. `on_ready` gets the server's URL once it accepts requests."""
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    raise_file_limit()
    state = ServerState(llms, settings)
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_to_stderr(as_json=settings.log_format == "json"))
        server = _Server(state, lambda: on_ready(url), _listeners(settings, stack))
        # After draining, uvicorn raises the signal again, which must not end us just yet.
        hangs_up = signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN  # nohup ignores it
        for number in (signal.SIGTERM, signal.SIGHUP) if hangs_up else (signal.SIGTERM,):
            stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        stack.callback(state.preparers.join)  # abandoned work may still be using the engine
        server.run([listener])


def _listeners(settings: Settings, stack: contextlib.ExitStack) -> list[Callable[[Record], None]]:
    found: list[Callable[[Record], None]] = []
    if settings.access_log or settings.log_prompts:
        found.append(functools.partial(log_request, with_prompts=settings.log_prompts))
    if settings.otlp_traces_endpoint is not None:
        from trtstack.serve.watch.traces import Tracer

        tracer = stack.enter_context(contextlib.closing(Tracer(settings.otlp_traces_endpoint)))
        found.append(tracer.record)
    return found


class _Server(uvicorn.Server):
    def __init__(
        self,
        state: ServerState,
        on_ready: Callable[[], object],
        listeners: Sequence[Callable[[Record], None]],
    ) -> None:
        self._connections = Connections(state.max_connections, state.overload_log)
        config = uvicorn.Config(
            Watched(create_app(state), listeners),
            http=functools.partial(Connection, self._connections),  # type: ignore[arg-type]
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._state = state
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # a full collection would otherwise walk every imported module, mid-stream
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_POLL == 0:
            self._state.metrics.poll()
            self._connections.drop_overdue()
            self._state.overload_log.write_what_is_due()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop, timeout = asyncio.get_running_loop(), self._state.settings.drain_timeout
        loop.call_later(timeout, self._state.abort_all)
        loop.call_later(timeout + _SECONDS_FOR_LAST_WORDS, self._connections.drop_all)
        await super().shutdown(sockets)
