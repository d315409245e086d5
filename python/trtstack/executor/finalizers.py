"""Stops an executor once its owner is garbage, or the interpreter exits."""

import threading
import weakref
from collections.abc import Callable

from trtstack._executor import is_tier_thread


def finalize(owner: object, stop: Callable[[], None]) -> Callable[[], None]:
    """Like `weakref.finalize`, for a `stop` that waits for the executor's threads."""

    def run() -> None:
        if is_tier_thread():  # the garbage collector runs anywhere, and this would wait for itself
            threading.Thread(target=stop, daemon=False).start()
        else:
            stop()

    return weakref.finalize(owner, run)
