"""Tells the operator what was turned away, without a line for each of a flood."""

import logging
import time
from collections import Counter

_SECONDS_BETWEEN_LINES = 10
_logger = logging.getLogger("uvicorn.error")


class OverloadLog:
    """A reason's first case is logged at once, and later ones as a count."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._due: dict[str, float] = {}

    def add(self, reason: str) -> None:
        """`reason` is one of a fixed few, with nothing of a client's in it."""
        self._counts[reason] += 1
        self.write_what_is_due()

    def write_what_is_due(self) -> None:
        now = time.monotonic()
        for reason in [reason for reason in self._counts if now >= self._due.get(reason, now)]:
            count = self._counts.pop(reason)
            _logger.warning(reason if count == 1 else f"{reason} ({count} times)")
            self._due[reason] = now + _SECONDS_BETWEEN_LINES
