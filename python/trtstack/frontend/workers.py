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
_largest: contextvars.ContextVar[float] = contextvars.ContextVar("largest")  # of the lane


class _OutgrownError(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


class Workers:
    """Work waits only behind work of about its own size."""

    def __init__(self) -> None:
        self._lanes = {size: ThreadPoolExecutor(threads) for size, threads in _LANES.items()}

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """If this is cancelled, `work` never starts, or ends at its next `stop_if_abandoned`."""
        largest = next(largest for largest in self._lanes if size <= largest)
        abandoned, context = threading.Event(), contextvars.Context()
        context.run(_abandoned.set, abandoned)
        context.run(_largest.set, largest)
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._lanes[largest], context.run, work)
        except _OutgrownError as outgrown:
            size = outgrown.size
        finally:
            abandoned.set()
        return await self.run(size, work)

    def join(self) -> None:
        for lane in self._lanes.values():
            lane.shutdown()


def admit_size(size: int) -> None:
    """Work that turns out larger than its bytes, as an image does, starts again among its like."""
    if size > _largest.get(math.inf):
        raise _OutgrownError(size)


def stop_if_abandoned() -> None:
    """Long work calls this between its steps."""
    if (abandoned := _abandoned.get(None)) is not None and abandoned.is_set():
        raise asyncio.CancelledError
