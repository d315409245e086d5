"""Checks an engine's files against the hashes in its config.json, or records the user's edits."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from trtstack.engine.directory import TEXT_FILES, Engine, EngineError
from trtstack_machine.file_hashes import has_sha256, sha256_of
from trtstack_machine.safe_writes import keep_access
from trtstack_machine.text_hashes import dump_config, text_has_sha256, text_sha256


def verify_hashes(engine: Engine, *, reread: bool = False) -> list[str]:
    """Returns the names of the files that it checked. Raises EngineError naming every bad one.

    With `reread`, it does not take the cache's word that a file has not changed.
    """
    names = engine.files
    with ThreadPoolExecutor() as pool:  # hashing releases the GIL
        verdicts = list(pool.map(partial(_is_sound, engine, reread), names))
    if bad := [name for name, is_sound in zip(names, verdicts, strict=True) if not is_sound]:
        raise engine.changed(bad)
    return names


def _is_sound(engine: Engine, reread: bool, name: str) -> bool:
    path, digest = engine.path / name, engine.config["files"][name]["sha256"]
    try:
        if name in TEXT_FILES:
            return text_has_sha256(path.read_bytes(), digest)
        return sha256_of(path, reread=True) == digest if reread else has_sha256(path, digest)
    except OSError as error:
        raise EngineError(f"cannot read {path}: {error.strerror}") from None


def seal(
    folder: str | os.PathLike[str], check: Callable[[Engine], None] | None = None
) -> list[str]:
    """Makes edited, added and deleted text files, and an edited config.json, part of an engine.

    Returns their names. The weights are never vouched for. `check` may refuse the edited engine.
    """
    engine, edited = Engine.open_edited(folder)
    files: dict[str, Any] = dict(engine.config["files"])
    for name in TEXT_FILES:
        if (engine.path / name).is_file():
            content = (engine.path / name).read_bytes()
            if not text_has_sha256(content, files.get(name, {}).get("sha256")):
                files[name] = {"size": len(content), "sha256": text_sha256(content)}
                edited.append(name)
        elif files.pop(name, None) is not None:
            edited.append(name)
    earlier = engine.config.get("edited", [])
    config = engine.config | {"files": files, "edited": sorted({*earlier, *edited})}
    verify_hashes(sealed := Engine(engine.path, config))
    if edited:
        if check is not None:
            check(sealed)
        _replace_config(engine.path / "config.json", dump_config(config))
    return edited


def _replace_config(path: Path, text: str) -> None:
    """Never in place: a copy of the engine that links to this file has not been edited."""
    if not os.access(path.parent, os.W_OK):
        raise EngineError(f"cannot write to {path.parent}: seal it as its owner, or seal a copy")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".trtstack-") as folder:
        with (draft := Path(folder, path.name)).open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        keep_access(draft, path)
        draft.replace(path)
