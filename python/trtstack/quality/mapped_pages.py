"""Keeps the weights that a running engine has read from piling up in this process's memory.

An executor maps its files, and a step reads them from front to back. Pages that are released stay
in the system's file cache for as long as it has room, and come back when they are next read.
"""

import ctypes
import mmap
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

_MAPS = Path("/proc/self/maps")
_SECONDS_BETWEEN_RELEASES = 0.01

Span = tuple[int, int]  # an address, and a size


def mappings_of(files: Collection[Path]) -> set[Span]:
    """This process's read-only ones. A system that does not list them has none."""
    names, spans = {bytes(file.resolve()) for file in files}, set()
    for line in _MAPS.read_bytes().splitlines() if _MAPS.exists() else ():
        addresses, access, _, _, _, *name = line.split(maxsplit=5)
        if access == b"r--p" and names.intersection(name):
            start, stop = (int(address, 16) for address in addresses.split(b"-"))
            spans.add((start, stop - start))
    return spans


@contextmanager
def releasing(spans: Collection[Span]) -> Iterator[None]:
    """The spans must stay mapped until this ends: what took their place would be erased."""
    madvise, finished = ctypes.CDLL(None).madvise, threading.Event()
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def release() -> None:
        while not finished.wait(_SECONDS_BETWEEN_RELEASES):
            for address, size in spans:
                madvise(address, size, mmap.MADV_DONTNEED)

    thread = threading.Thread(target=release, name="release-pages", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
