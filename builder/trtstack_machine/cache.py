"""The user's cache: engines built on demand, hashes of verified files, and TensorRT's timings.

cpp/support/cache_folder.cpp has the same rules, for programs with no Python.
"""

import os
import stat
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("TRTSTACK_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "trtstack"


def open_cache_folder(part: str = "") -> Path:
    """The cache or a folder in it, made private if it is new. Raises OSError if it is unfit."""
    for folder in (cache_folder(), cache_folder() / part):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        check_trusted(folder)
    return folder


def check_trusted(path: Path) -> None:
    """Whoever can write to the cache chooses what this user runs."""
    found, user = path.stat(), os.geteuid()
    # Many systems give each user a group of the same number, and a umask that lets it write.
    is_own_group = user != 0 and found.st_gid == user == os.getegid()
    if found.st_uid not in (user, 0):
        raise PermissionError(f"{path} belongs to another user")
    if found.st_mode & (stat.S_IWOTH if is_own_group else stat.S_IWOTH | stat.S_IWGRP):
        raise PermissionError(f"other users can write to {path}")
