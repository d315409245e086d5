"""Gives each request an id, and tells the log and the tracer how it went."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtstack.frontend.choices import Choices
from trtstack.serve.watch.logs import REQUEST_ID

_HEADER = b"x-request-id"
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_KEY = "trtstack.record"
_POLLED = ("/health", "/metrics")
_LONGEST_PATH = 256
_logger = logging.getLogger("trtstack.requests")


@dataclass(slots=True)
class Record:
    """What is known of one request. Its times are those of time.monotonic()."""

    id: str
    method: str
    path: str  # without its query, which may hold a secret
    headers: Sequence[tuple[bytes, bytes]]
    start: float = field(default_factory=time.monotonic)
    end: float = 0
    status: int = 499  # until a status line is sent
    error: int | None = None  # the status that a stream would have had, had it not begun
    model: str | None = None
    choices: Choices | None = None

    def fields(self) -> dict[str, Any]:
        """None of them is a prompt or an answer."""
        found: dict[str, Any] = {"status": self.status, "error": self.error, "model": self.model}
        spans = {"duration": (self.start, self.end)}
        if (choices := self.choices) is not None:
            found |= choices.usage()._asdict()
            found["finish_reason"] = ",".join(sorted(choices.finish_reasons)) or None
            spans |= choices.phases()
            if "prefill" in spans:
                spans["first_token"] = self.start, spans["prefill"][1]
        found |= {f"{name}_ms": round(1000 * (b - a), 1) for name, (a, b) in spans.items()}
        return {name: value for name, value in found.items() if value is not None}


def note(scope: Scope, **facts: Any) -> None:
    """Sets fields of the request's `Record`, if it is watched."""
    for name, value in facts.items() if _KEY in scope else ():
        setattr(scope[_KEY], name, value)


def log_request(record: Record, *, with_prompts: bool) -> None:
    fields = {"method": record.method, "path": record.path} | record.fields()
    if with_prompts and record.choices is not None:
        fields["prompts"] = [each.prompt or each.token_ids for each in record.choices.prompts]
    _logger.info("%s %s", record.method, record.path, extra={"fields": fields})


class Watched:
    """The outermost layer, so that every response has the id, a failure's too."""

    def __init__(self, app: ASGIApp, listeners: Sequence[Callable[[Record], None]]) -> None:
        self._app, self._listeners = app, listeners

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
        request_id = given.decode() if _USABLE_ID.fullmatch(given) else secrets.token_hex(16)
        path = scope["raw_path"][:_LONGEST_PATH].decode("ascii", "replace")  # so, still escaped
        record = scope[_KEY] = Record(request_id, scope["method"][:16], path, scope["headers"])
        REQUEST_ID.set(request_id)  # for the rest of this task, in which a traceback is logged

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_HEADER, request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            del scope[_KEY]  # a connection keeps its last scope, and the record has the prompts
            record.end = time.monotonic()
            for listener in self._listeners if path not in _POLLED or record.status != 200 else ():
                listener(record)
