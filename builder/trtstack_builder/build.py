"""One build, from start to end: define, fuse, choose formats, lower, install."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir

from trtstack_builder import engine_dir, passes
from trtstack_builder.checkpoint.config import Config, read_json
from trtstack_builder.checkpoint.source import Source, locate
from trtstack_builder.checkpoint.tensors import RandomTensors, StoredTensors, Tensors
from trtstack_builder.checkpoint.tokenizer import TextAssets, read_text_assets
from trtstack_builder.errors import BuildError, Notify, Progress
from trtstack_builder.models import find_family
from trtstack_builder.models.network import Dimensions, Network
from trtstack_builder.options import BuildOptions
from trtstack_builder.passes.formats import assign_formats
from trtstack_builder.targets.cpu import CpuTarget
from trtstack_builder.targets.cuda import CudaTarget
from trtstack_builder.targets.engine_file import FORMAT_VERSION, EngineFile, Json
from trtstack_builder.targets.plan import lower
from trtstack_builder.targets.target import Precision, Target
from trtstack_builder.targets.tensorrt.engine import ONNX_FILES, TensorRtBuild
from trtstack_builder.targets.tensorrt.interface import Interface
from trtstack_builder.targets.tensorrt.target import TensorRtTarget
from trtstack_builder.targets.weights import WeightWriter

_TARGETS: dict[str, Callable[[BuildOptions, Dimensions], Target]] = {
    "cpu": CpuTarget,
    "cuda": CudaTarget,
    "tensorrt": TensorRtTarget,
}
_RANK_FILE = "rank0.engine"
_TOKENS_PER_BLOCK = 32


@dataclass(frozen=True)
class BuildResult:
    path: Path
    notices: tuple[str, ...]  # what the user should know about this engine


@dataclass(frozen=True)
class _Model:
    """A checkpoint as far as its small files describe it."""

    source: Source
    architecture: str
    dims: Dimensions
    graph: ir.Graph
    tensors: Tensors
    text: TextAssets


def build_engine(
    model: str | Path,
    output_dir: str | Path,
    options: BuildOptions,
    progress: Progress | None = None,
) -> BuildResult:
    """Compiles a hub model or a checkpoint folder. On any failure, `output_dir` stays as it was."""
    notices: list[str] = []
    try:
        destination = Path(output_dir).expanduser().resolve()
        engine_dir.check_destination(destination)
        defined = _define(locate(model, options.revision), options, notices.append)
        _compile(defined, options, destination, progress or (lambda *_: None), notices.append)
    except OSError as error:
        raise BuildError(f"cannot build {output_dir}: {error}") from error
    except MemoryError as error:
        raise BuildError(f"not enough memory to build {model}: {error}") from error
    return BuildResult(destination, tuple(notices))


def _define(source: Source, options: BuildOptions, notify: Notify) -> _Model:
    config = Config(read_json(source.config_path))
    family = find_family(config, notify)
    dims = family.read_dimensions(config)
    tensors = (
        RandomTensors(config) if options.random_weights else StoredTensors(source, family.naming)
    )
    network = Network(dims, tensors)
    graph = network.finish(family.define(network, config))
    text = read_text_assets(source.folder, config, dims.vocab_size, notify)
    return _Model(source, family.architecture, dims, graph, tensors, text)


def _compile(
    model: _Model, options: BuildOptions, destination: Path, progress: Progress, notify: Notify
) -> None:
    # Whatever can be refused is refused before the weights are downloaded.
    target = _TARGETS[options.target](options, model.dims)
    limits = _limits(options, target, model.dims)
    kept = ONNX_FILES if options.keep_onnx else ()
    engine_dir.check_destination(destination, [_RANK_FILE, *model.text.files, *kept])
    precision = target.precision(model.tensors.open())

    passes.fuse(model.graph)
    assign_formats(model.graph, partial(target.choose_format, precision.dtype), notify)

    random = options.random_weights
    writer = WeightWriter(target, precision.dtype, random, partial(progress, "Packing weights"))
    with engine_dir.staged(destination, durable=not random) as staging:
        with (staging / _RANK_FILE).open("w+b") as file:
            engine_file = EngineFile(file, hold=random)
            if isinstance(target, TensorRtTarget):
                interface = Interface(model.dims, precision, limits)
                build = TensorRtBuild(
                    target, interface, model.source.model, options, progress, notify
                )
                plan = build.lower(model.graph, writer, engine_file, staging)
            else:
                plan = lower(model.graph, model.dims, precision, writer, engine_file)
            progress("Writing the engine", 0, 1)
            digests = {_RANK_FILE: engine_file.finish(plan)}
        for name, content in model.text.files.items():
            (staging / name).write_bytes(content)
            digests[name] = hashlib.sha256(content).hexdigest()
        files = {
            name: {"size": (staging / name).stat().st_size, "sha256": digest}
            for name, digest in digests.items()
        } | {name: {"size": (staging / name).stat().st_size, "optional": True} for name in kept}
        config = _describe(model, options, precision) | {"build_config": limits, "files": files}
        (staging / engine_dir.CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n")
    progress("Writing the engine", 1, 1)


def _limits(options: BuildOptions, target: Target, dims: Dimensions) -> Json:
    max_seq_len = options.max_seq_len or dims.max_positions
    if max_seq_len > dims.max_positions:
        raise BuildError(
            f"--max-seq-len {max_seq_len} exceeds the model's {dims.max_positions} positions"
        )
    return {
        "max_seq_len": max_seq_len,
        "max_batch_size": options.max_batch_size or target.max_batch_size,
        "max_num_tokens": options.max_num_tokens or target.max_num_tokens,
        "tokens_per_block": options.tokens_per_block or _TOKENS_PER_BLOCK,
    }


def _describe(model: _Model, options: BuildOptions, precision: Precision) -> Json:
    dims = model.dims
    return {
        "format": engine_dir.FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "version": version("trtstack"),
        "target": options.target,
        "source": {
            "model": model.source.model,
            "revision": model.source.commit,
            "random_weights": options.random_weights,
        },
        "pretrained_config": {
            "architecture": model.architecture,
            "dtype": precision.dtype,
            "vocab_size": dims.vocab_size,
            "hidden_size": dims.hidden_size,
            "num_hidden_layers": dims.num_layers,
            "num_attention_heads": dims.num_heads,
            "num_key_value_heads": dims.num_kv_heads,
            "head_size": dims.head_size,
            "max_position_embeddings": dims.max_positions,
            "mapping": {"world_size": 1, "tp_size": 1, "pp_size": 1},
            "quantization": {
                "quant_algo": None if options.qformat == "full_prec" else options.qformat,
                "kv_cache_quant_algo": None
                if options.kv_cache_dtype == "auto"
                else options.kv_cache_dtype,
            },
        },
        "eos_token_ids": model.text.eos_token_ids,
    }
