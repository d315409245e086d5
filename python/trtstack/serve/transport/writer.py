"""Sends one response, no faster than its client reads."""

from collections.abc import Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Send

from trtstack.frontend.workers import Workers
from trtstack.serve.transport.encoded import to_json

JSON = [(b"content-type", b"application/json")]
EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]
_BLOCK = 256 << 10  # bytes
_MOST_ON_THE_LOOP = 16 << 10


def json_response(content: Any, status: int = 200, **headers: str) -> Response:
    return Response(to_json(content), status, headers, "application/json")


class Writer:
    def __init__(self, send: Send, workers: Workers) -> None:
        self.started = False
        self._send = send
        self._workers = workers

    async def write(
        self, headers: list[tuple[bytes, bytes]], parts: Iterator[bytes], size: int, *, last: bool
    ) -> None:
        """Takes `parts` a block at a time, on a thread if their estimated `size` is large."""
        exhausted = False
        while not exhausted:
            if size <= _MOST_ON_THE_LOOP:
                block, exhausted = _next_block(parts)
            else:
                block, exhausted = await self._workers.run(size, lambda: _next_block(parts))
            ends = exhausted and last
            if not self.started:
                self.started = True
                length = [(b"content-length", b"%d" % len(block))] if ends else []
                await self._send(
                    {"type": "http.response.start", "status": 200, "headers": headers + length}
                )
            if block or ends:
                await self._send(
                    {"type": "http.response.body", "body": block, "more_body": not ends}
                )


def _next_block(parts: Iterator[bytes]) -> tuple[bytes, bool]:
    block = bytearray()
    for part in parts:
        block += part
        if len(block) >= _BLOCK:
            return bytes(block), False
    return bytes(block), True
