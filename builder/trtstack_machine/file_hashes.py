"""The SHA-256 of large files, each read only once: the cache remembers it until the file changes.

cpp/runtime/engine/file_hashes.cpp shares these records.
docs/internals/engine-format.md#identity gives the rules.
"""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from trtstack_machine.cache import open_cache_folder

_SMALLEST_REMEMBERED = 16 << 20  # a smaller one is hashed in 10 ms
_SECOND = 10**9


def sha256_of(path: Path, *, reread: bool = False) -> str:
    with path.open("rb") as file:
        began, before = time.time_ns(), os.fstat(file.fileno())
        record = _record_of(path, before)
        if record is not None and not reread:
            with suppress(OSError, ValueError):
                version, _, digest = record.read_text().rpartition(" ")
                if version == _version(before):
                    return digest
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        is_unchanged = _version(os.fstat(file.fileno())) == _version(before)
    if record is not None and is_unchanged and began > _settled_at(before):
        _write(record, before, digest)
    return digest


def has_sha256(path: Path, digest: str) -> bool:
    """A record is never the only reason for a refusal."""
    return sha256_of(path) == digest or sha256_of(path, reread=True) == digest


def remember_sha256(path: Path, digest: str) -> None:
    """For a file that the caller has just written and hashed."""
    written = path.stat()
    if (record := _record_of(path, written)) is not None:
        time.sleep(min(max(_settled_at(written) - time.time_ns(), 0) / _SECOND, 3))
        if time.time_ns() >= _settled_at(written):
            _write(record, written, digest)


def _version(file: os.stat_result) -> str:
    """A program can set a file's mtime back, but not its ctime."""
    return f"{file.st_size} {file.st_mtime_ns} {file.st_ctime_ns}"


def _settled_at(file: os.stat_result) -> int:
    """Until then, another write could get the same times, since file systems' clocks are coarse."""
    return file.st_ctime_ns + (_SECOND // 20 if file.st_ctime_ns % _SECOND else 2 * _SECOND)


def _record_of(path: Path, file: os.stat_result) -> Path | None:
    # An image, such as a squashfs, has whatever whole seconds its maker chose, even as ctime.
    is_in_image = file.st_ctime_ns % _SECOND == 0 and os.statvfs(path).f_flag & os.ST_RDONLY
    if file.st_size < _SMALLEST_REMEMBERED or is_in_image:
        return None
    try:
        return open_cache_folder("hashes") / f"{file.st_dev}-{file.st_ino}"
    except (OSError, RuntimeError):  # the second: there is no home folder
        return None


def _write(record: Path, file: os.stat_result, digest: str) -> None:
    with suppress(OSError), tempfile.NamedTemporaryFile("w", dir=record.parent) as draft:
        draft.write(f"{_version(file)} {digest}")
        draft.flush()
        Path(draft.name).replace(record)
