"""Makes an engine directory appear whole, and never at the cost of anyone's files."""

import ctypes
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trtstack_builder.engine.access import inherit_access, is_more_private
from trtstack_builder.errors import BuildError, Notify, listing
from trtstack_machine.file_hashes import remember_sha256
from trtstack_machine.safe_writes import keep_access, narrow_access
from trtstack_machine.text_hashes import config_was_changed, text_has_sha256, text_sha256

FORMAT_NAME = "trtstack-engine"
CONFIG_NAME = "config.json"
_STAGING_PREFIX = ".trtstack-build-"
_TEXT_SUFFIXES = (".json", ".jinja")
_LEFT_BY_SYSTEMS = ("lost+found", "Thumbs.db", "desktop.ini")  # besides hidden files
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(destination: Path, names: Collection[str] = ()) -> set[str]:
    """Refuses a folder that cannot take the named files. Returns those of its present engine."""
    if not destination.exists():
        return set()
    if not destination.is_dir():
        raise BuildError(f"{destination} exists and is not a folder")
    entries, config = _entries(destination), _config_in(destination)
    owned = entries & {CONFIG_NAME, *config["files"]} if config else set()
    if not owned and any(name[0] != "." and name not in _LEFT_BY_SYSTEMS for name in entries):
        raise BuildError(
            f"{destination} is not empty and is not a trtstack engine, so it is left alone: "
            "choose another output folder"
        )
    if in_the_way := sorted((entries - owned) & set(names)):
        raise BuildError(
            f"the build would overwrite {listing(in_the_way)} in {destination}, which the engine "
            "there did not bring: move it away, or choose another output folder"
        )
    if not os.access(destination, os.W_OK):
        raise BuildError(f"{destination} cannot be written to: choose another output folder")
    return owned


def check_edits(destination: Path, new_content: Callable[[str], bytes | None]) -> None:
    """Refuses to lose what a user has changed in the engine there, unless the new one has it."""
    config = _config_in(destination)
    sealed = edited if isinstance(edited := config.get("edited"), list) else []

    def would_be_lost(name: str, entry: object) -> bool:
        path = destination / name
        if entry is None:  # its deletion was sealed
            return not path.exists() and new_content(name) is not None
        if not (name.endswith(_TEXT_SUFFIXES) and path.is_file() and isinstance(entry, dict)):
            return False
        content, new = path.read_bytes(), new_content(name)
        is_changed = "sha256" in entry and not text_has_sha256(content, entry["sha256"])
        is_in_new = new is not None and text_has_sha256(content, text_sha256(new))
        return (is_changed or name in sealed) and not is_in_new

    if not config:
        return
    if CONFIG_NAME in sealed or config_was_changed((destination / CONFIG_NAME).read_bytes()):
        raise BuildError(
            f"{destination / CONFIG_NAME} has been changed since it was built, and the build "
            "would undo that: delete the engine, or choose another output folder"
        )
    entries = dict.fromkeys(map(str, sealed)) | config["files"]
    if lost := [name for name, entry in entries.items() if would_be_lost(name, entry)]:
        raise BuildError(
            f"the build would lose the changes made to {listing(lost)} in {destination}: copy "
            "them to the checkpoint, move them away, or choose another output folder"
        )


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
    """Yields a hidden, private folder on the destination's disk, and removes it afterwards."""
    home = destination if _must_stay_in_place(destination) else destination.parent
    home.mkdir(parents=True, exist_ok=True)
    folder = home / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    with ExitStack() as stack:
        with _locked(home):
            _remove_abandoned(home)
            folder.mkdir(0o700)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(_locked(folder))
        yield folder


@contextmanager
def staged(
    destination: Path, sources: Collection[Path], notify: Notify, *, durable: bool
) -> Iterator[Path]:
    """Yields an empty folder, whose files become the destination's engine if the block succeeds.

    `sources` are the files and folders that it is made from.
    """
    with scratch(destination) as hidden:
        (staging := hidden / "engine").mkdir()
        yield staging
        if durable:
            for path in staging.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        files = _config_in(staging)["files"]
        with _locked(destination.parent):
            owned = check_destination(destination, _entries(staging))
            check_edits(destination, lambda n: (staging / n).read_bytes() if n in files else None)
            _set_access(staging, destination, sources, notify)
            _install(staging, destination, owned)
            for name, entry in files.items():  # so that its first start reads no more than others
                if name.endswith(".engine"):
                    remember_sha256(destination / name, entry["sha256"])


def _set_access(
    staging: Path, destination: Path, sources: Collection[Path], notify: Notify
) -> None:
    if old := _config_in(destination):
        is_narrowed = is_more_private(_config_in(staging)["source"], old.get("source"))
        inherit_access(staging, destination / CONFIG_NAME, notify)
        if not is_narrowed:
            return
        notify("its sources are more private than the last engine's, and so are its files")
    for path in (*staging.iterdir(), staging):
        narrow_access(path, sources)


def _install(staging: Path, destination: Path, owned: set[str]) -> None:
    if not destination.exists():
        staging.rename(destination)
        return
    names = _entries(staging)
    holds_nothing_else = set(os.listdir(destination)) == owned  # noqa: PTH208
    if holds_nothing_else and keep_access(staging, destination) and _exchange(staging, destination):
        return
    # The folder itself has to stay, so its files are replaced one by one. Meanwhile config.json
    # describes no engine, and lists the files of both, for the build that follows a kill.
    unfinished = staging / f"{_STAGING_PREFIX}{CONFIG_NAME}"
    listed: dict[str, object] = {name: {} for name in sorted((owned | names) - {CONFIG_NAME})}
    unfinished.write_text(json.dumps({"format": FORMAT_NAME, "format_version": 1, "files": listed}))
    keep_access(unfinished, staging / CONFIG_NAME)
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
        not _config_in(destination)  # so that new files get the group and ACL that it hands down
        or destination.is_mount()
        or _mount_of(destination) != _mount_of(destination.parent)
        or destination.samefile(os.curdir)
        or not os.access(destination.parent, os.W_OK)
    )


def _mount_of(folder: Path) -> list[str]:
    """Unlike its device, this tells a bind mount from the disk that it shows part of."""
    with ExitStack() as stack, suppress(OSError):
        stack.callback(os.close, descriptor := os.open(folder, os.O_PATH))
        lines = Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines()
        return [line for line in lines if line.startswith("mnt_id")]
    return []


def _entries(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.name.startswith(_STAGING_PREFIX)}


def _config_in(folder: Path) -> dict[str, Any]:
    """That of the engine there, or else nothing."""
    with suppress(OSError, ValueError, RecursionError):
        match json.loads((folder / CONFIG_NAME).read_bytes()):
            case {"format": name, "files": dict()} as config if name == FORMAT_NAME:
                return dict(config)
    return {}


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
