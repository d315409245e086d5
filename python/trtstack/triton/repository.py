"""Writes the four models' folders."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from trtstack.engine import Engine
from trtstack.runtime_options import RuntimeOptions
from trtstack.triton.settings import Settings
from trtstack.triton.tensors import HOST_MODEL, PUBLIC_MODELS, Signature, Tensor

_MARK = "# Written by `trtstack triton`."
_UNUSED = Signature((Tensor("unused", "BOOL", required=True),), (Tensor("nothing", "BOOL"),))


def write_repository(
    engine: Engine,
    repository: Path,
    runtime: RuntimeOptions,
    *,
    decoupled: bool = True,
    response_per_sequence: bool = False,
    exclude_input: bool = False,
    copy_engine: bool = True,
) -> None:
    """Replaces the models that an earlier call wrote, and leaves any others in the repository."""
    if response_per_sequence and not decoupled:
        raise ValueError("--response-per-sequence cannot go with --no-decoupled")
    names = [HOST_MODEL, *PUBLIC_MODELS]
    source = engine.path.resolve()
    for name in names:
        _check_replaceable(repository / name)
        if not copy_engine and source.is_relative_to((repository / name).resolve()):
            raise ValueError(f"{engine.path} lies in the model that this would replace: copy it")
    settings = Settings("engine" if copy_engine else str(source), exclude_input, runtime)
    host_config = _config(_UNUSED, 0, False, settings.parameters())
    splitting = {"response_per_sequence": "true"} if response_per_sequence else {}
    rows = runtime.max_batch_size or engine.config["build_config"]["max_batch_size"]

    repository.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=repository, prefix=".trtstack-") as hidden:
        staging = Path(hidden)
        _write_model(staging / HOST_MODEL, "host", host_config)
        if copy_engine:
            _copy_engine(engine, staging / HOST_MODEL / "1" / "engine")
        for name, signature in PUBLIC_MODELS.items():
            config = _config(signature, rows, decoupled, {"interface": name, **splitting})
            _write_model(staging / name, "front", config)
        for name in names:
            if (repository / name).exists():
                (repository / name).rename(staging / f"former-{name}")
            (staging / name).rename(repository / name)


def _check_replaceable(folder: Path) -> None:
    config = folder / "config.pbtxt"
    if folder.exists() and not (config.is_file() and _MARK.encode() in config.read_bytes()):
        raise ValueError(
            f"{folder} was not written by `trtstack triton`, so it is left alone: "
            "move it away, or choose another repository"
        )


def _copy_engine(engine: Engine, folder: Path) -> None:
    """By hard links where it can. A build never changes an engine's files in place."""
    folder.mkdir()
    for name in {"config.json", *engine.config["files"]} & {p.name for p in engine.path.iterdir()}:
        try:
            (folder / name).hardlink_to((engine.path / name).resolve())
        except OSError:
            shutil.copyfile(engine.path / name, folder / name)


def _write_model(folder: Path, module: str, config: str) -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    (folder / "1" / "model.py").write_text(
        f"from trtstack.triton.{module} import TritonPythonModel  # noqa: F401\n"
    )


def _config(
    signature: Signature, max_batch_size: int, decoupled: bool, parameters: Mapping[str, str]
) -> str:
    lines = [
        _MARK,
        'backend: "python"',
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
    return "\n".join(lines) + "\n"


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
