"""redis-py's connections, with a deadline for a whole call and with values received in place."""

import math
import select
import socket
import threading
import time
from typing import Any

import redis


class _Call(threading.local):
    """What this thread is asking of a server."""

    deadline = math.inf
    destination: memoryview | None = None  # for a value of just its size

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self.deadline


call = _Call()


class _PunctualSocket:
    """A socket's own timeout bounds each wait, but not a reply that trickles."""

    def __init__(self, inner: socket.socket) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        if name.startswith("recv") and call.is_late:
            raise TimeoutError
        return getattr(self._inner, name)


class _Punctual:
    def _connect(self) -> _PunctualSocket:
        if call.is_late:  # a cluster's client tries node after node
            raise TimeoutError
        return _PunctualSocket(super()._connect())  # type: ignore[misc]


class TlsConnection(_Punctual, redis.SSLConnection):
    pass


class TcpConnection(_Punctual, redis.Connection):
    def can_read(self, timeout: float = 0) -> bool:
        """The pool asks before each call. The answer is nearly always no, and this is quicker."""
        if (peer := self._get_socket()) is not None:
            poller = select.poll()
            poller.register(peer, select.POLLIN)
            if not poller.poll(1000 * timeout):
                return False
        return super().can_read(timeout)

    def read_response(self, *args: Any, **options: Any) -> Any:
        """redis-py's parsers would copy a value three times, with the GIL held. They get every
        other reply, and have nothing buffered here, since a GET is never pipelined."""
        if (value := call.destination) is not None and (peer := self._get_socket()) is not None:
            header, ending = b"$%d\r\n" % len(value), bytearray(2)
            try:
                if peer.recv(len(header), socket.MSG_PEEK) == header:
                    _fill([memoryview(bytearray(header)), value, memoryview(ending)], peer)
                    if ending != b"\r\n":
                        raise OSError("a value is longer than it was said to be")
                    return value
            except OSError as error:
                self.disconnect()  # type: ignore[no-untyped-call]
                raise redis.ConnectionError(str(error)) from None
        return super().read_response(*args, **options)


def _fill(parts: list[memoryview], peer: socket.socket) -> None:
    """In as few system calls as can be, since each has to win the GIL back."""
    while any(parts):
        if not (count := peer.recvmsg_into(parts)[0]):
            raise OSError("the server closed the connection")
        for index, part in enumerate(parts):
            parts[index], count = part[count:], max(0, count - len(part))
