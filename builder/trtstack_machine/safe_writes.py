"""The rules for whatever a command writes.

It is none of the command's inputs. It appears whole. If it replaces something, it has that one's
owner and modes; if it is new, it is open to nobody to whom its sources are not.
"""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ACL_NAMES = ("system.posix_acl_access", "system.posix_acl_default")


def is_same_file(first: Path, second: Path) -> bool:
    """Whether writing one would change the other. Neither need exist yet."""
    if first.exists() and second.exists():
        return first.samefile(second) and not (first.is_char_device() or first.is_fifo())
    return os.path.realpath(first) == os.path.realpath(second)


def check_apart(output: Path, inputs: Iterable[Path]) -> None:
    """Refuses an output that is an input, or lies in one, under any name or link."""
    if not output.exists():
        return
    for given in inputs:
        for path in (given, *(given.rglob("*") if given.is_dir() else ())):
            if is_same_file(path, output):
                name = "it" if path == output else f"it is {path}, and"
                raise ValueError(f"cannot write {output}: {name} is an input of this command")


def check_writable(path: Path) -> None:
    """For a file, before the work that fills it."""
    if path.exists():
        if not os.access(path, os.W_OK):
            raise ValueError(f"cannot write {path}: it is read-only")
    elif not (folder := Path(os.path.realpath(path)).parent).is_dir():
        raise ValueError(f"the folder of {path} does not exist")
    else:
        try:
            path.resolve()
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, RuntimeError) as error:  # the second: a loop of links
            raise ValueError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


def keep_access(new: Path, old: Path) -> bool:
    """Gives `new` the group, owner, ACL and mode of `old`. Returns whether the system let it."""
    wanted = old.stat()
    for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
        with suppress(OSError):  # only root can give a file away
            os.chown(new, owner, group)
    for name in _ACL_NAMES:
        with suppress(OSError):  # it has none
            os.removexattr(new, name)
        with suppress(OSError):
            os.setxattr(new, name, os.getxattr(old, name))
    with suppress(PermissionError):  # a file system with no modes
        new.chmod(stat.S_IMODE(wanted.st_mode))
    found = new.stat()
    return (found.st_uid, found.st_gid) == (wanted.st_uid, wanted.st_gid)


def narrow_access(new: Path, sources: Iterable[Path]) -> None:
    """Lets the group and the others do to a file or folder only what they can to each source."""
    made = new.stat()
    mode = stat.S_IMODE(made.st_mode)
    for source in map(Path.stat, sources):
        group = source.st_mode >> 3 if source.st_gid == made.st_gid else source.st_mode
        for shift, rights in ((0, source.st_mode), (3, group)):
            if not rights & stat.S_IROTH:
                mode &= ~(stat.S_IRWXO << shift)
            if not rights & stat.S_IWOTH:
                mode &= ~(stat.S_IWOTH << shift)
    with suppress(PermissionError):  # a file system with no modes
        new.chmod(mode)


@contextmanager
def replacing(path: Path, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields the name of a draft, which becomes the file at `path` if the block succeeds."""
    target = path.resolve()
    beside = not path.exists() or (_is_plain_file(path) and os.access(target.parent, os.W_OK))
    home = target.parent if beside else None
    with tempfile.TemporaryDirectory(dir=home, prefix=".trtstack-") as folder:
        yield (draft := Path(folder, path.name))
        with draft.open("rb") as content:
            os.fsync(content.fileno())
            if not path.exists():
                narrow_access(draft, sources)
                draft.replace(target)
            elif not (beside and keep_access(draft, target) and _swap(draft, target)):
                with path.open("wb") as file:  # the file itself has to stay
                    shutil.copyfileobj(content, file)


def _is_plain_file(path: Path) -> bool:
    """Not a device or a pipe, nor a file that is also reached by a second name or as stdout."""
    found = path.stat()
    is_stdout = os.path.samestat(found, os.fstat(1))
    return stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and not is_stdout


def _swap(draft: Path, target: Path) -> bool:
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno != errno.EBUSY:  # a file that is mounted into a container
            raise
        return False
    return True
