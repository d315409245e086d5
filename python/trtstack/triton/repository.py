"""Writes the four models' folders."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from trtstack.engine import Engine
from trtstack.engine.hashes import verify_hashes
from trtstack.executor.runtime_options import RuntimeOptions
from trtstack.frontend.limits import DEFAULT_QUEUE_SIZE
from trtstack.support.progress import Notice, show_notice
from trtstack.triton import folders
from trtstack.triton.settings import Settings
from trtstack.triton.tensors import HOST_MODEL, PUBLIC_MODELS, Signature, Tensor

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
    max_queue_size: int = DEFAULT_QUEUE_SIZE,
    notice: Notice = show_notice,
) -> None:
    """Updates the models that an earlier call wrote, and leaves all else in the repository."""
    if response_per_sequence and not decoupled:
        raise ValueError("--response-per-sequence cannot go with --no-decoupled")
    source, copy = engine.path.resolve(), repository / HOST_MODEL / folders.ENGINE
    kept = [Path(runtime.draft_engine)] if runtime.draft_engine else []
    for path in kept if copy_engine else [source, *kept]:
        if path.resolve() == copy.resolve():
            raise ValueError(f"{path} is the engine that this would replace: copy it elsewhere")
    engine_dir = "engine" if copy_engine else str(source)
    settings = Settings(engine_dir, exclude_input, max_queue_size, runtime)
    splitting = {"response_per_sequence": "true"} if response_per_sequence else {}
    rows = runtime.max_batch_size or engine.config["build_config"]["max_batch_size"]
    models = {HOST_MODEL: (_config(_UNUSED, 0, False, settings.parameters()), _code("host"))}
    for name, signature in PUBLIC_MODELS.items():
        config = _config(signature, rows, decoupled, {"interface": name, **splitting})
        models[name] = config, _code("front")
    for name, (config, code) in models.items():
        folders.check_model(repository / name, config, code)
    folders.check_engine(copy, engine if copy_engine else None)

    repository.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=repository, prefix=".trtstack-") as hidden:
        verify_hashes(engine)
        for name, (config, code) in models.items():
            Path(hidden, name, folders.CODE).parent.mkdir(parents=True)
            Path(hidden, name, folders.CODE).write_text(code)
            Path(hidden, name, folders.CONFIG).write_text(config)
        if copy_engine:
            folders.copy_engine(engine, Path(hidden, HOST_MODEL, folders.ENGINE), copy)
        for name in models:
            folders.install(Path(hidden, name), repository / name, notice)


def _code(module: str) -> str:
    return f"from trtstack.triton.{module} import TritonPythonModel  # noqa: F401\n"


def _config(
    signature: Signature, max_batch_size: int, decoupled: bool, parameters: Mapping[str, str]
) -> str:
    lines = [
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
