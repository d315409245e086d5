"""What the cache of built engines holds, and its bound. engine_cache.py fills it.

An engine is a folder NAME. Beside it, NAME.stamp says what it was built from and bears the time of
its last use, and NAME.lock is locked while it is built. Those who run it share a lock on NAME.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trtstack.engine import TEXT_FILES, Engine
from trtstack.support.progress import show_notice
from trtstack.support.sizes import parse_size
from trtstack_machine.cache import cache_folder

_DEFAULT_BOUND = "100GB"
_NAME = re.compile(r".*-[0-9a-f]{16}")


@dataclass(frozen=True)
class CachedEngine:
    path: Path
    size: int
    last_used: float  # Unix time
    builder: str | None  # the hash of the code that built it. None: the build did not finish
    model: str = "unknown"
    target: str = "unknown"
    qformat: str = "unknown"


def cache_bound() -> int:
    try:
        return parse_size(os.environ.get("TRTSTACK_CACHE_SIZE") or _DEFAULT_BOUND)
    except ValueError as error:
        raise ValueError(f"TRTSTACK_CACHE_SIZE: {error}") from None


def cached_engines() -> list[CachedEngine]:
    """The most recently used first. A folder that a user has put there is not one."""
    found = []
    for lock in cache_folder().glob("*.lock"):
        path = lock.with_suffix("")
        if _NAME.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
            with contextlib.suppress(FileNotFoundError):  # another process is replacing it
                found.append(_describe(path))
    return sorted(found, key=lambda engine: -engine.last_used)


def hold(owner: object, path: Path) -> Callable[[], object]:
    """No process prunes this engine until the result is called, or `owner` is garbage."""
    stack = contextlib.ExitStack()
    if (path := path.resolve()).parent == cache_folder().resolve():
        note_use(path)  # it may have been given by its path
        with contextlib.suppress(OSError):  # such as a file system with no locks
            stack.enter_context(_locked(path, fcntl.LOCK_SH))
    return weakref.finalize(owner, stack.close)


def prune(
    max_size: int,
    is_unwanted: Callable[[CachedEngine], bool] = lambda engine: False,
    *,
    dry_run: bool = False,
) -> list[CachedEngine]:
    """Removes the unwanted, then the least recently used down to `max_size`, and returns them.

    An engine that is running or being built stays.
    """
    engines = sorted(cached_engines(), key=lambda each: (not is_unwanted(each), each.last_used))
    total, removed = sum(engine.size for engine in engines), []
    for engine in engines:
        if (total > max_size or is_unwanted(engine)) and _remove(engine.path, dry_run):
            total -= engine.size
            removed.append(engine)
    return removed


def is_busy(path: Path) -> bool:
    return not _remove(path, dry_run=True)


def note_use(path: Path) -> None:
    with contextlib.suppress(OSError):  # the cache may be on a volume that is read-only
        os.utime(stamp_of(path), (now := time.time(), now))  # finer than the kernel's own tick


def stamp_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.stamp")


def lock_of(path: Path) -> Path:
    """It is never removed: two processes could then each lock a file of this name."""
    return path.with_name(f"{path.name}.lock")


def set_aside_if_changed(engine: Path) -> None:
    """Keeps a user's edits from a rebuild or a pruning. Damage to text looks like an edit too."""
    from trtstack_builder import BuildError
    from trtstack_builder.engine import directory

    try:
        directory.check_destination(engine, TEXT_FILES)
        directory.check_edits(engine, lambda _: None)
    except BuildError:
        kept = engine.replace(tempfile.mkdtemp(prefix=f"{engine.name}.changed-", dir=engine.parent))
        for weights in kept.glob("rank*.engine"):
            weights.unlink()
        show_notice(f"the cached engine was damaged or edited: its text files are kept in {kept}")


def _describe(path: Path) -> CachedEngine:
    size = sum(file.lstat().st_size for file in path.iterdir())
    try:
        stamp, engine = stamp_of(path), Engine.open(path)
        builder, model = json.loads(stamp.read_text())["builder"], engine.config["source"]["model"]
        used = stamp.stat().st_mtime
        return CachedEngine(path, size, used, builder, model, engine.target, engine.qformat)
    except (ValueError, OSError, LookupError, TypeError):
        return CachedEngine(path, size, path.stat().st_mtime, None)


def _remove(path: Path, dry_run: bool) -> bool:
    try:
        with (
            _locked(lock_of(path), fcntl.LOCK_EX | fcntl.LOCK_NB),
            _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB),
        ):
            if not dry_run:
                stamp_of(path).unlink(missing_ok=True)  # first, so that no half of it is a hit
                set_aside_if_changed(path)
                if path.exists():
                    shutil.rmtree(path)
    except (BlockingIOError, FileNotFoundError):
        return False
    return True


@contextlib.contextmanager
def _locked(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
