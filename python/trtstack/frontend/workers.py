"""Threads for what would hold up the event loop."""

import asyncio
import contextvars
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Threads for work on up to so many bytes. They are few, since they take turns with the event
# loop to hold the interpreter, and since tokenizing needs hundreds of times a text's memory.
_LANES = {16 << 10: 2, 256 << 10: 2, 2 << 20: 1, math.inf: 1}

_abandoned: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")


class Workers:
    """Work waits only behind work of about its own size."""

    def __init__(self) -> None:
        self._lanes = {size: ThreadPoolExecutor(threads) for size, threads in _LANES.items()}

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """If this is cancelled, `work` never starts, or ends at its next `stop_if_abandoned`."""
        lane = next(lane for largest, lane in self._lanes.items() if size <= largest)
        abandoned, context = threading.Event(), contextvars.Context()
        context.run(_abandoned.set, abandoned)
        try:
            return await asyncio.get_running_loop().run_in_executor(lane, context.run, work)
        finally:
            abandoned.set()

    def join(self) -> None:
        for lane in self._lanes.values():
            lane.shutdown()


def stop_if_abandoned() -> None:
    """Long work calls this between its steps."""
    if (abandoned := _abandoned.get(None)) is not None and abandoned.is_set():
        raise asyncio.CancelledError
