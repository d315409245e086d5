"""The server's log on stderr, a line for each entry: as text, or as JSON."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)

_BARE = re.compile(r"[\w./:,@-]+", re.ASCII)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname, "message": record.getMessage().strip()}
        fields: dict[str, Any] = dict(getattr(record, "fields", {}))
        # Timers inherit the context of the request that set them, so others' lines get no id.
        if (fields or record.exc_info) and (request_id := REQUEST_ID.get()):
            fields = {"request_id": request_id} | fields
        trace = [self.formatException(record.exc_info)] if record.exc_info else []
        if self._as_json:
            return json.dumps(head | fields | ({"exception": trace[0]} if trace else {}))
        pairs = [f"{k}={_word(v)}" for k, v in fields.items() if k not in ("method", "path")]
        return "\n".join([" ".join([*head.values(), *pairs]), *trace])


def _word(value: object) -> str:
    """Nothing that a client sends can end the line, or pass for another field."""
    return value if isinstance(value, str) and _BARE.fullmatch(value) else json.dumps(value)


@contextlib.contextmanager
def logging_to_stderr(*, as_json: bool) -> Iterator[None]:
    """Our requests, and every library's warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.getLogger("trtstack.requests").setLevel(logging.INFO)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
