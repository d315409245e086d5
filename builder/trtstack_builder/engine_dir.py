"""Makes an engine directory appear whole, and never at the cost of anyone's files."""

import ctypes
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trtstack_builder.errors import BuildError, listing

FORMAT_NAME = "trtstack-engine"
CONFIG_NAME = "config.json"
_STAGING_PREFIX = ".trtstack-build-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(destination: Path, names: Collection[str] = ()) -> set[str]:
    """Refuses a folder that cannot take the named files. Returns those of its present engine."""
    if not destination.exists():
        return set()
    if not destination.is_dir():
        raise BuildError(f"{destination} exists and is not a folder")
    entries = _entries(destination)
    owned = _engine_files(destination) & entries
    if entries and not owned:
        raise BuildError(
            f"{destination} is not empty and is not a trtstack engine, so it is left alone: "
            "choose another output folder"
        )
    if in_the_way := sorted((entries - owned) & set(names)):
        raise BuildError(
            f"the build would overwrite {listing(in_the_way)} in {destination}, which the engine "
            "there did not bring: move it away, or choose another output folder"
        )
    return owned


def check_free_space(destination: Path, needed: int) -> None:
    """`destination` need not exist yet."""
    folder = next(path for path in (destination, *destination.parents) if path.exists())
    if (free := shutil.disk_usage(folder).free) < needed:
        raise BuildError(
            f"about {needed / 1e6:,.0f} MB of disk are needed in {folder}, "
            f"which has {free / 1e6:,.0f} MB free"
        )


@contextmanager
def scratch(destination: Path) -> Iterator[Path]:
    """Yields a hidden folder on the destination's disk, and removes it afterwards."""
    home = destination if _must_stay_in_place(destination) else destination.parent
    home.mkdir(parents=True, exist_ok=True)
    folder = home / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    with ExitStack() as stack:
        with _locked(home):
            _remove_abandoned(home)
            folder.mkdir()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(_locked(folder))
        yield folder


@contextmanager
def staged(destination: Path, *, durable: bool) -> Iterator[Path]:
    """Yields an empty folder, whose files become the destination's engine if the block succeeds."""
    with scratch(destination) as staging:
        yield staging
        if durable:
            for path in staging.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        with _locked(staging.parent):
            _install(staging, destination)


def _install(staging: Path, destination: Path) -> None:
    names = _entries(staging)
    owned = check_destination(destination, names)
    if not destination.exists():
        staging.rename(destination)
        return
    if staging.parent != destination and set(os.listdir(destination)) == owned:  # noqa: PTH208
        shutil.copymode(destination, staging)
        if _exchange(staging, destination):
            return
    # The folder itself has to stay, so its files are replaced one by one. Meanwhile config.json
    # describes no engine, and lists the files of both, for the build that follows a kill.
    unfinished = staging / f"{_STAGING_PREFIX}{CONFIG_NAME}"
    listed: dict[str, object] = {name: {} for name in sorted((owned | names) - {CONFIG_NAME})}
    unfinished.write_text(json.dumps({"format": FORMAT_NAME, "format_version": 1, "files": listed}))
    with ExitStack() as stack:
        for name in owned:  # an open file is quick to replace: its blocks are freed on closing
            with suppress(OSError):
                stack.enter_context((destination / name).open("rb"))
        unfinished.replace(destination / CONFIG_NAME)
        for name in owned - names:
            (destination / name).unlink()
        for name in [*sorted(names - {CONFIG_NAME}), CONFIG_NAME]:
            (staging / name).replace(destination / name)


def _must_stay_in_place(destination: Path) -> bool:
    return destination.is_dir() and (
        destination.is_mount()
        or destination.samefile(os.curdir)
        or not os.access(destination.parent, os.W_OK)
    )


def _entries(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.name.startswith(_STAGING_PREFIX)}


def _engine_files(folder: Path) -> set[str]:
    with suppress(OSError, ValueError):
        match json.loads((folder / CONFIG_NAME).read_bytes()):
            case {"format": name, "files": dict(files)} if name == FORMAT_NAME:
                return {CONFIG_NAME, *files}
    return set()


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)


def _remove_abandoned(home: Path) -> None:
    """A running build holds its staging folder's lock, so an unlocked one was left by a kill."""
    for folder in home.glob(f"{_STAGING_PREFIX}*"):
        with _locked(folder, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields whether the lock is held. Some network file systems cannot lock a folder."""
    with ExitStack() as stack:
        held = False
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held
