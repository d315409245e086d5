"""Brings freshly written models into a repository, at the cost of nothing that the user made."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trtstack.engine import Engine
from trtstack.support.progress import Notice
from trtstack_machine.safe_writes import keep_access, narrow_access

CONFIG, ENGINE, BACKEND = "config.pbtxt", "engine", "libtriton_trtstack.so"
_CODE = "1/model.py"  # of a model on the Python backend
_OUR_CODE = r"from trtstack\.triton\.(front|host) import TritonPythonModel  # noqa: F401\n"
_MARK = "# Written by `trtstack triton`."


def marked(config: str) -> str:
    """With a first line that tells later whether the rest was edited."""
    return f"{_MARK} Checksum: {hashlib.sha256(config.encode()).hexdigest()[:16]}\n{config}"


def highest_version(folder: Path) -> int:
    return max((int(p.name) for p in folder.glob("*") if p.name.isdecimal()), default=1)


def is_decoupled(folder: Path) -> bool:
    return bool(re.search(r"^[^#\n]*decoupled\s*:\s*[tT]", _read(folder / CONFIG), re.MULTILINE))


def check_model(folder: Path, config: str) -> None:
    """Refuses a folder that is another tool's, or whose config has edits that would be lost."""
    if not folder.exists():
        return
    present, code = _read(folder / CONFIG), _read(folder / _CODE)
    is_our_code = re.fullmatch(_OUR_CODE, code)
    if _MARK not in present and (present or not (is_our_code or (folder / BACKEND).exists())):
        raise ValueError(
            f"{folder} was not written by `trtstack triton`, so it is left alone: "
            "move it away, or choose another repository"
        )
    if code and not is_our_code:
        raise ValueError(f"{folder / _CODE} was edited, but would not be run: move it away first")
    if f"{_MARK} Checksum" in present and _is_edited(present) and not _has_mark_of(config, present):
        raise ValueError(
            f"{folder / CONFIG} was edited, and these options would rewrite it: "
            "give the options that wrote it, or move it away and make the edits again"
        )


def check_engine(folder: Path, new: Engine | None) -> None:
    """Refuses to replace the copy of an engine if that would lose an edit or a file."""
    if folder.is_symlink():
        raise ValueError(f"{folder} is a link, so it is left alone: remove it first")
    listed, names = _files_of(folder), _files_of(new.path) if new else {}
    for name in sorted(listed.keys() | names.keys()):
        path = folder / name
        if not path.exists() or (new and name in names and path.samefile(new.path / name)):
            continue
        hashes = {files[name] for files in (listed, names) if name in files}
        is_text = path.suffix in (".json", ".jinja")  # nobody edits weights
        if name not in listed or (is_text and None not in hashes and _hash(path) not in hashes):
            raise ValueError(f"{path} was edited or added, and would be lost: move it away first")


def copy_engine(engine: Engine, folder: Path, former: Path) -> None:
    """By hard links, unless those would change who can read the files of the `former` copy."""
    folder.mkdir()
    is_shared_on_purpose = _source_of(former) == _source_of(engine.path)
    for name in _files_of(engine.path):
        source, copy, old = engine.path / name, folder / name, former / name
        if not source.exists():  # an optional file
            continue
        if not ((not old.exists() or _access(old) == _access(source)) and _link(source, copy)):
            shutil.copyfile(source, copy)
            if old.exists():
                keep_access(copy, old)
            if not (old.exists() and is_shared_on_purpose):
                narrow_access(copy, [source])
    narrow_access(folder, [engine.path, *filter(Path.exists, [former])])


def install(staged: Path, folder: Path, notice: Notice) -> None:
    """An existing folder stays, with its owner, its modes and whatever else it holds."""
    if not folder.exists():
        staged.rename(folder)
        return
    present, config = _read(folder / CONFIG), _read(staged / CONFIG)
    if _has_mark_of(config, present):
        (staged / CONFIG).unlink()
        if _is_edited(present):
            notice(f"{folder / CONFIG} keeps its edits")
    elif present:
        keep_access(staged / CONFIG, folder / CONFIG)
        if _is_edited(present) and present.partition("\n")[2] != config.partition("\n")[2]:
            former = folder / f"{CONFIG}.{_hash(folder / CONFIG)[:8]}"
            keep_access(shutil.copyfile(folder / CONFIG, former), folder / CONFIG)
            notice(f"{folder / CONFIG} had no checksum to show edits, so it is kept as {former}")
    if (folder / BACKEND).exists():
        keep_access(staged / BACKEND, folder / BACKEND)
    engine = Path(str(highest_version(staged)), ENGINE)
    stale = _files_of(folder / engine).keys() - _files_of(staged / engine).keys()
    for new, target in list(_moves(staged, folder)):
        new.replace(target)
    for path in [Path(_CODE), *(engine / name for name in stale)]:
        (folder / path).unlink(missing_ok=True)


def _moves(staged: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """A config, which vouches for the other files, comes after them."""
    if not (staged.is_dir() and target.is_dir()):
        # A Triton that polls would reload a model whose library was replaced by its equal.
        if not (staged.name in (BACKEND, ".keep") and _are_equal(staged, target)):
            yield staged, target
        return
    for path in sorted(staged.iterdir(), key=lambda path: path.stem == "config"):
        yield from _moves(path, target / path.name)


def _files_of(folder: Path) -> dict[str, str | None]:
    """The hash that an engine lists for each of its files. The engine may be damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files = json.loads((folder / "config.json").read_bytes())["files"]
        names = (name for name in files if Path(name).name == name)
        return {"config.json": None} | {name: files[name].get("sha256") for name in names}
    return {}


def _source_of(folder: Path) -> tuple[object, object] | None:
    """An engine's model, and who could read that."""
    with suppress(ValueError, OSError):
        source = Engine.open(folder).config["source"]
        return source["model"], source.get("readable_by")
    return None


def _is_edited(config: str) -> bool:
    return config != marked(config.partition("\n")[2])


def _has_mark_of(config: str, present: str) -> bool:
    return config.partition("\n")[0] in present


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""


def _are_equal(path: Path, other: Path) -> bool:
    return other.is_file() and path.read_bytes() == other.read_bytes()


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _access(path: Path) -> tuple[int, int, int]:
    found = path.stat()
    return found.st_uid, found.st_gid, found.st_mode


def _link(source: Path, copy: Path) -> bool:
    try:
        copy.hardlink_to(source.resolve())
    except OSError:
        return False
    return True
