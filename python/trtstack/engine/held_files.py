"""An engine's files as they were when it opened, which a rebuild may since have replaced."""

import itertools
import json
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtstack.engine.directory import HEADER, rank_file


class HeldFiles:
    """It checks nothing: the executor does, as it opens the same files."""

    def __init__(self, engine: Path) -> None:
        self._config = b"{}"
        self._ranks: list[int] = []
        weakref.finalize(self, _close, self._ranks)
        with suppress(OSError, ValueError):
            self._config = (engine / "config.json").read_bytes()
            for rank in itertools.count():
                self._ranks.append(os.open(engine / rank_file(rank), os.O_RDONLY | os.O_NONBLOCK))

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self._config))

    def plan(self, rank: int) -> dict[str, Any]:
        *_, offset, size = self._header(rank)
        return dict(json.loads(os.pread(self._ranks[rank], size, offset)))

    def read_data(self, rank: int, offset: int, size: int) -> bytes:
        """From the data section."""
        return os.pread(self._ranks[rank], size, self._header(rank)[3] + offset)

    def _header(self, rank: int) -> tuple[Any, ...]:
        return HEADER.unpack(os.pread(self._ranks[rank], HEADER.size, 0))


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
