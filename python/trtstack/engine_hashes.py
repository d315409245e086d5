"""Checks an engine's files against the hashes in its config.json, which opening it does not."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from trtstack.engine import Engine


def verify_hashes(engine: Engine) -> list[str]:
    """Returns the names of the files that it checked. Raises EngineError naming every bad one."""
    names = [name for name, entry in engine.config["files"].items() if not _is_optional(entry)]
    with ThreadPoolExecutor() as pool:  # hashing releases the GIL
        problems = [problem for problem in pool.map(partial(_problem, engine), names) if problem]
    if problems:
        raise engine.damaged(", and ".join(problems))
    return names


def _is_optional(entry: object) -> bool:
    """What --keep-onnx leaves has no hash, and is never run."""
    return isinstance(entry, dict) and bool(entry.get("optional")) and "sha256" not in entry


def _problem(engine: Engine, name: str) -> str | None:
    entry = engine.config["files"][name]
    if Path(name).name != name:
        return f"config.json lists {name}, which is outside the engine"
    if not isinstance(entry, dict) or not isinstance(entry.get("sha256"), str):
        return f"config.json has no hash for {name}"
    try:
        with (engine.path / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        return f"{name} cannot be read ({error.strerror})"
    return None if digest == entry["sha256"] else f"{name} does not have the hash in config.json"
