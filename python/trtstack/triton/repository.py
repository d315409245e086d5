"""Writes the folders of an engine's models."""

import dataclasses
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from trtstack import _executor
from trtstack.engine import Engine
from trtstack.engine.hashes import verify_hashes
from trtstack.support.progress import Notice, show_notice
from trtstack.triton import folders
from trtstack.triton.settings import Settings
from trtstack.triton.tensors import (
    HOST_MODEL,
    POOLING_MODELS,
    PUBLIC_MODELS,
    TOKEN_MODEL,
    Signature,
    Tensor,
)

_UNUSED = Signature((Tensor("unused", "BOOL", required=True),), (Tensor("nothing", "BOOL"),))


@dataclass(frozen=True, kw_only=True)
class Export:
    name: str | None = None  # comes before each model's own
    version: int | None = None  # of the executor; None: its highest, or 1
    decoupled: bool | None = None  # None: the text models are, and `tensorrt_llm` if it was
    response_per_sequence: bool = False
    llm_api: bool = False
    copy_engine: bool = True

    def __post_init__(self) -> None:
        if self.response_per_sequence and self.decoupled is False:
            raise ValueError("--response-per-sequence cannot go with --no-decoupled")
        if self.name is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", self.name, re.ASCII):
            raise ValueError(f"--name takes letters, digits, '.', '_' and '-', not {self.name!r}")

    def name_of(self, model: str) -> str:
        return f"{self.name}_{model}" if self.name else model


def write_repository(
    engine: Engine,
    repository: Path,
    settings: Settings,
    export: Export,
    notice: Notice = show_notice,
) -> None:
    """Updates the models that an earlier call wrote, and leaves all else in the repository."""
    host = export.name_of(HOST_MODEL)
    highest = folders.highest_version(repository / host)
    version = str(export.version or highest)
    source, copy = engine.path.resolve(), repository / host / version / folders.ENGINE
    kept = [Path(settings.runtime.draft_engine)] if settings.runtime.draft_engine else []
    for path in kept if export.copy_engine else [source, *kept]:
        if path.resolve() == copy.resolve():
            raise ValueError(f"{path} is the engine that this would replace: copy it elsewhere")
    if not export.copy_engine:
        settings = dataclasses.replace(settings, engine_dir=str(source))
    rows = settings.runtime.max_batch_size or engine.config["build_config"]["max_batch_size"]
    configs = {host: _config(_UNUSED, 0, False, settings.parameters())}
    if engine.task in POOLING_MODELS:
        configs[export.name_of(engine.task)] = _pooling_config(engine.task, rows, settings, export)
    for model in PUBLIC_MODELS if engine.task == "generate" else ():
        configs[export.name_of(model)] = _public_config(model, rows, export, repository)
    for name, config in configs.items():
        folders.check_model(repository / name, config)
    folders.check_engine(copy, engine if export.copy_engine else None)

    repository.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=repository, prefix=".trtstack-") as hidden:
        verify_hashes(engine)
        for name, config in configs.items():
            _stage(Path(hidden, name), version if name == host else "1", config)
        if export.copy_engine:
            former = repository / host / str(highest) / folders.ENGINE
            staged = Path(hidden, host, version, folders.ENGINE)
            folders.copy_engine(engine, staged, copy if copy.exists() else former)
        for name in configs:
            folders.install(Path(hidden, name), repository / name, notice)
    if int(version) < highest:
        notice(f"{repository / host} has a version {highest}, and Triton serves the highest")


def _stage(folder: Path, version: str, config: str) -> None:
    (folder / version).mkdir(parents=True)
    (folder / version / ".keep").touch()  # git and object stores drop an empty folder
    (folder / folders.CONFIG).write_text(config)
    shutil.copyfile(Path(_executor.__file__).with_name(folders.BACKEND), folder / folders.BACKEND)


def _pooling_config(model: str, rows: int, settings: Settings, export: Export) -> str:
    flags = {
        "--decoupled": export.decoupled,
        "--response-per-sequence": export.response_per_sequence,
        "--llm-api": export.llm_api,
        "--exclude-input-in-output": settings.exclude_input_in_output,
    }
    if given := [flag for flag, is_set in flags.items() if is_set]:
        raise ValueError(f"{given[0]} is for an engine that generates")
    parameters = {"interface": model, "executor": export.name_of(HOST_MODEL)}
    return _config(POOLING_MODELS[model], rows, False, parameters)


def _public_config(model: str, rows: int, export: Export, repository: Path) -> str:
    signature, decoupled = PUBLIC_MODELS[model], export.decoupled
    parameters = {"interface": model, "executor": export.name_of(HOST_MODEL)}
    if model.endswith("processing"):
        return _config(signature, rows, False, parameters)
    if export.response_per_sequence:
        parameters["response_per_sequence"], decoupled = "true", True
    if model != TOKEN_MODEL:
        return _config(signature, rows, decoupled is not False, parameters)

    if decoupled is None:
        decoupled = folders.is_decoupled(repository / export.name_of(model))
        if not decoupled:
            parameters["gather_streams"] = "true"

    # Triton gives every tensor an axis for the batch, or none. So this model declares its own.
    def whole(tensor: Tensor) -> Tensor:
        is_flat = not tensor.batched or (export.llm_api and tensor.name in ("streaming", "stop"))
        return tensor if is_flat else dataclasses.replace(tensor, dims=(-1, *tensor.dims))

    signature = Signature(tuple(map(whole, signature.inputs)), tuple(map(whole, signature.outputs)))
    return _config(signature, 0, decoupled, parameters)


def _config(
    signature: Signature, max_batch_size: int, decoupled: bool, parameters: Mapping[str, str]
) -> str:
    lines = [
        'backend: "trtstack"',
        f"max_batch_size: {max_batch_size}",
        f"model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}",
        "instance_group [ { count: 1 kind: KIND_CPU } ]",
        *_tensor_lines("input", signature.inputs),
        *_tensor_lines("output", signature.outputs),
        *(
            f"parameters {{ key: {_quoted(name)} value {{ string_value: {_quoted(text)} }} }}"
            for name, text in parameters.items()
        ),
    ]
    return folders.marked("\n".join(lines) + "\n")


def _tensor_lines(kind: str, tensors: Iterable[Tensor]) -> Iterable[str]:
    for tensor in tensors:
        optional = " optional: true" if kind == "input" and not tensor.required else ""
        fields = f"data_type: TYPE_{tensor.dtype} dims: {list(tensor.dims)}{optional}"
        yield f"{kind} {{ name: {_quoted(tensor.name)} {fields} }}"


def _quoted(text: str) -> str:
    """A string of protobuf's text format, in ASCII."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(
            f"config.pbtxt cannot hold {os.fsencode(text)!r}: it is not UTF-8"
        ) from None
    plain = set(range(0x20, 0x7F)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode()) + '"'
