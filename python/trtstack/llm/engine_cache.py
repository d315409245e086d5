"""Engines built on demand, and kept in the user's cache folder."""

import contextlib
import fcntl
import hashlib
import importlib.util
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from trtstack import __version__
from trtstack.engine import TEXT_FILES, Engine, is_engine
from trtstack.engine.hashes import verify_hashes
from trtstack.llm.cached_engines import (
    cache_bound,
    lock_of,
    note_use,
    prune,
    set_aside_if_changed,
    stamp_of,
)
from trtstack.support.progress import show_notice
from trtstack.support.sizes import format_size, parse_size
from trtstack_machine.cache import cache_folder, check_trusted, open_cache_folder
from trtstack_machine.file_hashes import has_sha256, sha256_of
from trtstack_machine.gpu import probe_gpus, resolve_target

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = (
    *("*.json", "*.jinja", "*.model", "merges.txt", "additional_chat_templates/*.jinja"),
    "[0-9]_*/config.json",  # of sentence-transformers' modules
)


def find_or_build_engine(model: str | os.PathLike[str], **build_options: Any) -> Path:
    """Returns `model` if it is an engine. Otherwise returns the cached engine built from it.

    Options are those of `BuildOptions` and `QualityOptions`; None stands for the default. A hit
    imports no builder and uses no network.
    """
    options = {name: value for name, value in build_options.items() if value is not None}
    if model == "":  # as a path, it would mean the current folder
        raise ValueError("the name of the engine or model is empty")
    path = Path(model).expanduser()
    if is_engine(path):
        for name in ("tokens_per_block", "moe_tp_size", "moe_ep_size"):
            if options.pop(name, None) is not None:
                show_notice(f"an engine keeps its own {name}")
        Engine.open(path).check_built_with(options)
        return path
    if not (path.exists() or (isinstance(model, str) and _HUB_NAME.fullmatch(model))):
        raise ValueError(
            f"{model} does not exist: give an engine, a checkpoint folder or a hub name"
        )
    return _cached_engine(_place_of(model), options)


def _place_of(name: str | os.PathLike[str]) -> Path | str:
    """An absolute path, or a hub name."""
    return path.resolve() if (path := Path(name).expanduser()).exists() else str(name)


def _cached_engine(source: Path | str, options: dict[str, Any]) -> Path:
    """Each source and set of options has one folder, rebuilt when the stamp beside it is stale."""
    target, _ = resolve_target(options.get("target", "auto"))
    options = {"qformat": "full_prec", "dtype": "auto", **options, "target": target}
    if options.get("tp_size") == 1:  # the default, under either spelling, has one folder
        del options["tp_size"]
    if options.get("kv_cache_dtype") == "auto":
        del options["kv_cache_dtype"]
    if "max_size" in options:
        options["max_size"] = parse_size(options["max_size"])
    if "calib_text" in options:
        options["calib_text"] = str(_place_of(options["calib_text"]))
    places = {"source": (source, options.get("revision"))}
    for role in {"tokenizer", "draft_head"} & options.keys():
        places[role] = _place_of(options[role]), None
        options[role] = str(places[role][0])
    key = json.dumps([str(source), __version__, options, _card_for(target)], sort_keys=True)
    name = f"{Path(source).name[:64]}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    engine, bound = cache_folder() / name, cache_bound()
    stamp = stamp_of(engine)
    _check_cache(engine, stamp)

    def inputs() -> dict[str, Any]:
        found: dict[str, Any] = {"builder": builder_sha256()}
        if (text := options.get("calib_text")) is not None:
            files = filter(Path.is_file, [Path(text), *Path(text).rglob("*")])
            found["calib_text"] = {str(file): sha256_of(file) for file in files}
        if "draft_head" in options:  # the engine has no hashes of its weights
            weights = Path(options["draft_head"]).glob("*.safetensors")
            found["draft_weights"] = {file.name: sha256_of(file) for file in weights}
        for role, (place, revision) in places.items():
            if isinstance(place, Path):
                found[role] = _small_files_of(place)
            elif snapshot := _downloaded(place, revision):
                # What has been deleted since the build does not count. What has been added does,
                # since a build that was offline may have lacked it.
                names = ("config.json", "generation_config.json", *TEXT_FILES)
                found |= {f"{role}/{n}": snapshot.name for n in names if (snapshot / n).exists()}
        return found

    if _is_current(engine, stamp, source, inputs()):
        note_use(engine)
        return engine
    with open(lock_of(engine), "w", opener=_private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another process may be building the same engine
        before = inputs()
        if not _is_current(engine, stamp, source, before):
            from trtstack.quality.build_progress import build_with_progress

            stamp.unlink(missing_ok=True)
            set_aside_if_changed(engine)
            build_with_progress(source, engine, options)
            for path in (engine, *engine.iterdir()):  # whatever the umask is
                if (mode := path.stat().st_mode) & 0o022:
                    path.chmod(mode & ~0o022)
            # A folder may have changed meanwhile; a hub model has only now been downloaded.
            hashed = {name: value for name, value in before.items() if isinstance(value, dict)}
            with open(stamp, "w", opener=_private) as file:
                json.dump(inputs() | hashed, file)
            shutil.copymode(engine / "config.json", stamp)
        note_use(engine)
        _keep_within(bound)  # under the lock, so this engine stays even if it alone is larger
    return engine


def _keep_within(bound: int) -> None:
    try:
        for engine in prune(bound):
            show_notice(
                f"removed {engine.path.name} ({format_size(engine.size)}) from the engine cache, "
                f"which keeps to {format_size(bound)}: TRTSTACK_CACHE_SIZE raises that"
            )
    except OSError as error:
        show_notice(f"the engine cache cannot be kept within its bound: {error}")


def _check_cache(*entries: Path) -> None:
    try:
        open_cache_folder()
        for entry in filter(Path.exists, entries):
            check_trusted(entry)
    except OSError as error:
        raise ValueError(
            f"the engine cache cannot be used: {error}. Mend that, as with `chmod -R go-w`, or set "
            "TRTSTACK_CACHE to a folder that only you can write to"
        ) from None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_current(folder: Path, stamp: Path, source: Path | str, inputs: dict[str, Any]) -> bool:
    with contextlib.suppress(ValueError, OSError, LookupError, TypeError):
        engine, built_from = Engine.open(folder), json.loads(stamp.read_text())
        if any(built_from[name] != value for name, value in inputs.items()):
            return False
        if isinstance(source, Path) and not engine.config["source"]["random_weights"]:
            weights = engine.config["source"]["sha256"]["weights"]
            if not all(has_sha256(_folder_of(source) / n, weights[n]) for n in weights):
                return False
        verify_hashes(engine)
        return True
    return False


def _folder_of(source: Path) -> Path:
    return source if source.is_dir() else source.parent


def _small_files_of(source: Path) -> dict[str, str | None]:
    """Their hashes, and the names of the weights: the engine has the hashes of those it took."""
    folder = _folder_of(source)
    files = (path for pattern in _SMALL_FILES for path in folder.glob(pattern))
    readable = (path for path in files if path.is_file() and os.access(path, os.R_OK))
    hashes: dict[str, str | None] = {str(p.relative_to(folder)): sha256_of(p) for p in readable}
    return hashes | {path.name: None for path in folder.glob("*.safetensors")}


def builder_sha256() -> str:
    """Of the code that decides what a build writes, which the version does not follow."""
    builder = importlib.util.find_spec("trtstack_builder")
    assert builder is not None and builder.origin is not None
    digest = hashlib.sha256()
    for package in (Path(builder.origin).parent, Path(__file__).parents[1] / "quality"):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _card_for(target: str) -> list[object]:
    """Only TensorRT's engines are made for one kind of processor, and by one release of it."""
    if target != "tensorrt":
        return []
    from trtstack_machine.tensorrt_install import compiled_headers

    gpu = probe_gpus().usable_gpu
    return [gpu and gpu.name, compiled_headers()]


def _downloaded(model: str, revision: str | None) -> Path | None:
    """The folder of a hub model's files, which is named after its commit."""
    from huggingface_hub import try_to_load_from_cache  # reads the hub's cache on disk, no more

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None
