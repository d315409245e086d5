"""Engines built on demand, and kept in the user's cache folder."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from trtstack import __version__
from trtstack.engine import Engine, EngineError, is_engine
from trtstack_machine.cache import cache_folder
from trtstack_machine.gpu import resolve_target


def find_or_build_engine(model: str | os.PathLike[str], **build_options: str | int | None) -> Path:
    """Returns `model` if it is an engine. Otherwise returns the cached engine built from it.

    Options are those of `BuildOptions`; None stands for the default. A hit imports no builder and
    uses no network. An engine takes no options, but for a `tp_size` that is its own.
    """
    options = {name: value for name, value in build_options.items() if value is not None}
    if model == "":  # as a path, it would mean the current folder
        raise ValueError("the name of the engine or model is empty")
    path = Path(model).expanduser()
    if is_engine(path):
        if (asked := options.pop("tp_size", None)) is not None:
            _check_ranks(Engine.open(path), asked)
        if options:
            raise ValueError(
                f"{model} is already an engine, so {' and '.join(options)} cannot apply: "
                "give the model instead"
            )
        return path
    if not path.exists() and not _could_be_hub_name(model):
        raise ValueError(
            f"{model} does not exist: give an engine, a checkpoint folder or a hub name"
        )
    return _cached_engine(path.resolve() if path.exists() else str(model), options)


def _check_ranks(engine: Engine, asked: object) -> None:
    if asked != engine.world_size:
        raise ValueError(
            f"{engine.path} was built with --tp-size {engine.world_size}, so it cannot run on "
            f"{asked!r} ranks: give the model instead"
        )


def _could_be_hub_name(model: str | os.PathLike[str]) -> bool:
    return isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) is not None


def _cached_engine(source: Path | str, options: dict[str, Any]) -> Path:
    """Each source and set of options has one folder, rebuilt when the stamp beside it is stale."""
    target = resolve_target(options.get("target", "auto"))
    options = {"qformat": "full_prec", "dtype": "auto", **options, "target": target.name}
    if options.get("tp_size") == 1:  # the default, under either spelling, has one folder
        del options["tp_size"]
    key = json.dumps([str(source), __version__, options], sort_keys=True)
    name = f"{Path(source).name[:64]}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    engine, stamp = cache_folder() / name, cache_folder() / f"{name}.stamp"

    def fingerprint() -> str | None:
        if isinstance(source, Path):
            return _folder_fingerprint(source)
        return _downloaded_commit(source, options.get("revision"))

    if _is_current(engine, stamp, fingerprint()):
        return engine
    engine.parent.mkdir(parents=True, exist_ok=True)
    with (cache_folder() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another process may be building the same engine
        before = fingerprint()
        if not _is_current(engine, stamp, before):
            stamp.unlink(missing_ok=True)
            _build(source, engine, options)
            # A folder may have changed meanwhile; a hub model has only now been downloaded.
            stamp.write_text((before if isinstance(source, Path) else fingerprint()) or "")
    return engine


def _is_current(engine: Path, stamp: Path, fingerprint: str | None) -> bool:
    """With no fingerprint the download has been deleted, and any engine built from it serves."""
    with contextlib.suppress(EngineError, FileNotFoundError):
        Engine.open(engine)
        return fingerprint in (stamp.read_text(), None)
    return False


def _folder_fingerprint(source: Path) -> str:
    """Sizes and times stand for the contents, which are too large to hash at every start."""
    folder = source if source.is_dir() else source.parent
    files = {
        str(path.relative_to(folder)): (path.stat().st_size, path.stat().st_mtime_ns)
        for pattern in ("*.json", "*.jinja", "*.safetensors", "*/*.jinja", "*/*.safetensors")
        for path in folder.glob(pattern)
        if path.is_file()
    }
    return json.dumps(files, sort_keys=True)


def _downloaded_commit(model: str, revision: str | None) -> str | None:
    from huggingface_hub import try_to_load_from_cache  # reads the hub's cache on disk, no more

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else None


def _build(source: Path | str, engine: Path, options: dict[str, Any]) -> None:
    from trtstack.building import build_with_progress
    from trtstack_builder import BuildOptions

    build_with_progress(source, engine, BuildOptions(**options))
