"""Bounds what a connection costs before, between and beside its requests.

uvicorn's h11 parser limits the size of headers, which httptools does not. Neither has a deadline
for them, and uvicorn's `limit_concurrency` refuses newcomers but keeps the silent.
"""

import asyncio
import contextlib
import resource
import time
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from trtstack.serve import settings
from trtstack.serve.transport.overload_log import OverloadLog

_SLICE = 4 << 10  # bytes of headers or chunks parsed in one turn of the loop
_MOST_PIPELINED = 64 << 10  # bytes sent ahead of a reply
_INVALID = (
    f"The request is not valid HTTP, or has more than {settings.MAX_HEADERS} headers "
    f"or {settings.MAX_HEADER_BYTES} bytes of them."
)


def raise_file_limit() -> None:
    """The usual soft limit of 1,024 is only for programs that call select()."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def connection_limit(max_sequences: int) -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    for_the_engine = min(files // 4, 256)
    return min(files - for_the_engine, max_sequences + settings.MAX_SPARE_CONNECTIONS)


class Connections:
    """At the limit, the connection that has waited for its client the longest makes room."""

    def __init__(self, limit: int, log: OverloadLog) -> None:
        self.log = log
        self._limit = limit
        self._open: set[Connection] = set()
        self._waiting: dict[Connection, None] = {}  # the longest first

    def add(self, connection: "Connection") -> None:
        self._open.add(connection)
        self._waiting[connection] = None
        if len(self._open) > self._limit:
            next(iter(self._waiting)).drop(f"it was the idlest at the limit of {self._limit}")

    def remove(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)

    def mark(self, connection: "Connection", *, waiting: bool) -> None:
        """Each call is a sign of life."""
        self._waiting.pop(connection, None)
        if waiting and connection in self._open:
            self._waiting[connection] = None

    def drop_overdue(self) -> None:
        now = time.monotonic()
        for connection in [
            each for each in self._waiting if each.due is not None and each.due < now
        ]:
            connection.drop(f"no request came within {settings.MAX_HEADER_SECONDS} s")

    def drop_all(self) -> None:
        for connection in list(self._open):
            connection.drop("its reply was not read before the server stopped")


class Connection(H11Protocol):
    def __init__(self, peers: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        # For headers, or the rest of a refused body. Between requests, uvicorn's own timer runs.
        self.due: float | None = time.monotonic() + settings.MAX_HEADER_SECONDS
        self._peers = peers
        self._unparsed = bytearray()

    def drop(self, reason: str) -> None:
        self._peers.log.add(f"closed a connection: {reason}")
        self._peers.remove(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._peers.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.remove(self)
        self._unset_keepalive_if_required()  # after a reset, uvicorn's timer would keep us alive
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        is_parsing = bool(self._unparsed)
        self._unparsed += data
        if is_parsing:
            self.transport.pause_reading()
        else:
            self._parse_a_slice()

    def send_400_response(self, msg: str) -> None:
        can_answer = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        if self.cycle is not None:
            self.cycle.disconnected = True
        if can_answer:
            super().send_400_response(_INVALID)
        self.transport.close()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_progress()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._note_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._note_progress()

    def _parse_a_slice(self) -> None:
        if self.transport.is_closing():
            return
        is_plain_body = self.conn.their_state is h11.SEND_BODY and not any(
            name == b"transfer-encoding" for name, _ in self.headers
        )
        data = bytes(self._unparsed if is_plain_body else self._unparsed[:_SLICE])
        del self._unparsed[: len(data)]
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):  # the request is all here
            if len(self.conn.trailing_data[0]) > _MOST_PIPELINED:
                return self.drop("it sent too much ahead of its reply")
            self.flow.resume_reading()  # or nobody would notice that the client has left
        if len(self.headers or ()) > settings.MAX_HEADERS:
            self._peers.log.add("closed a connection: it sent too many headers")
            return self.send_400_response(_INVALID)
        self._note_progress()
        if self._unparsed:
            self.transport.pause_reading()
            self.loop.call_soon(self._parse_a_slice)
        elif not self.flow.read_paused:
            self.transport.resume_reading()

    def _note_progress(self) -> None:
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if is_answering or self.transport.is_closing():
            self.due = None
        elif self.cycle and self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]:
            self.due = None
            # uvicorn stops this timer for the rest of a refused body, and does not start it again.
            self.timeout_keep_alive_task = self.timeout_keep_alive_task or self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        elif self.due is None:
            self.due = time.monotonic() + settings.MAX_HEADER_SECONDS
        has_sent_all = is_answering and not self.cycle.more_body
        self._peers.mark(self, waiting=not has_sent_all or self.flow.write_paused)
