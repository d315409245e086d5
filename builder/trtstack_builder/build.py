"""One build, from start to end: define, fuse, choose formats, shard, lower, install."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir

from trtstack_builder import engine_dir, passes
from trtstack_builder.checkpoint.config import Config, read_json
from trtstack_builder.checkpoint.source import Source, locate
from trtstack_builder.checkpoint.tensors import Naming, RandomTensors, StoredTensors, Tensors
from trtstack_builder.checkpoint.tokenizer import TextAssets, read_text_assets
from trtstack_builder.errors import BuildError, Notify, Progress
from trtstack_builder.importers import find_scheme
from trtstack_builder.importers.tensors import QuantizedTensors
from trtstack_builder.models import find_family
from trtstack_builder.models.network import Dimensions, Network
from trtstack_builder.options import BuildOptions
from trtstack_builder.outline import Outline, Tuning, matrices_of
from trtstack_builder.passes.formats import assign_formats
from trtstack_builder.passes.kv_scales import set_kv_scales
from trtstack_builder.passes.shard import shard
from trtstack_builder.passes.shard_sizes import Share, deal_shares, granularity_of
from trtstack_builder.quantize.calibration import apply_inputs
from trtstack_builder.quantize.formats import Role, WeightFormat
from trtstack_builder.targets.cpu import CpuTarget
from trtstack_builder.targets.cuda import CudaTarget
from trtstack_builder.targets.engine_file import FORMAT_VERSION, Json
from trtstack_builder.targets.rank_files import (
    Lowering,
    flat_plans,
    rank_file_names,
    write_rank_files,
)
from trtstack_builder.targets.target import Precision, Target
from trtstack_builder.targets.tensorrt.engine import TensorRtBuild, onnx_file_names
from trtstack_builder.targets.tensorrt.target import TensorRtTarget
from trtstack_builder.targets.weights import WeightWriter

_TARGETS: dict[str, Callable[[BuildOptions, Dimensions], Target]] = {
    "cpu": CpuTarget,
    "cuda": CudaTarget,
    "tensorrt": TensorRtTarget,
}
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


@dataclass(frozen=True)
class _Job:
    """A build that has passed its checks. Its graph is fused, and each matrix has a format."""

    model: _Model
    options: BuildOptions
    target: Target
    precision: Precision
    limits: Json
    shares: list[Share]
    destination: Path
    outline: Outline


def build_engine(
    model: str | Path,
    output_dir: str | Path,
    options: BuildOptions,
    progress: Progress | None = None,
    tuning: Tuning | None = None,
) -> BuildResult:
    """Compiles a hub model or a checkpoint folder. On any failure, `output_dir` stays as it was."""
    notices: list[str] = []
    tuning = tuning or Tuning()
    with _as_build_errors(model, output_dir):
        job = _prepare(model, output_dir, options, tuning.qformats, notices.append)
        _apply_calibration(job, tuning)
        _write(job, tuning, progress or (lambda *_: None), notices.append)
    return BuildResult(job.destination, tuple(dict.fromkeys(notices)))


def outline_build(model: str | Path, output_dir: str | Path, options: BuildOptions) -> Outline:
    """Makes a build's checks, and fetches the weights, but writes nothing."""
    with _as_build_errors(model, output_dir):
        return _prepare(model, output_dir, options, {}, lambda notice: None).outline


@contextmanager
def _as_build_errors(model: str | Path, output_dir: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot build {output_dir}: {error}") from error
    except MemoryError as error:
        raise BuildError(f"not enough memory to build {model}: {error}") from error


def _define(source: Source, options: BuildOptions, notify: Notify) -> _Model:
    config = Config(read_json(source.config_path))
    family = find_family(config, notify)
    dims = family.read_dimensions(config, options.max_seq_len)
    tensors = _tensors(source, config, family.naming, options)
    network = Network(dims, tensors, notify)
    graph = network.finish(family.define(network, config))
    text = read_text_assets(source.folder, config, dims.vocab_size, notify)
    return _Model(source, family.architecture, dims, graph, tensors, text)


def _tensors(source: Source, config: Config, naming: Naming, options: BuildOptions) -> Tensors:
    scheme = find_scheme(config, source.folder)
    if scheme is None:
        return RandomTensors(config) if options.random_weights else StoredTensors(source, naming)
    if options.random_weights:
        raise BuildError(
            "--random-weights cannot stand in for a quantized checkpoint: give the unquantized "
            "model's config, and --qformat"
        )
    return QuantizedTensors(source, naming, scheme)


def _prepare(
    name: str | Path,
    output_dir: str | Path,
    options: BuildOptions,
    qformats: Mapping[str, str],
    notify: Notify,
) -> _Job:
    # Whatever can be refused is refused before the weights are downloaded.
    destination = Path(output_dir).expanduser().resolve()
    engine_dir.check_destination(destination)
    model = _define(locate(name, options.revision), options, notify)
    imported = model.tensors if isinstance(model.tensors, QuantizedTensors) else None
    if imported and options.awq_block_size:
        raise BuildError("--awq-block-size cannot change a checkpoint that is already quantized")
    if not imported:
        _check_group_size(options, model.dims)
    options = imported.scheme.resolve(options) if imported else options
    target = _TARGETS[options.target](options, model.dims)
    limits = _limits(options, target, model.dims)
    granularity = granularity_of(target, model.dims, options, is_prequantized=bool(imported))
    shares = deal_shares(model.dims, granularity, options.tp_size)
    names = [*rank_file_names(options.tp_size), *model.text.files, *onnx_file_names(options)]
    engine_dir.check_destination(destination, names)
    precision = target.precision(model.tensors.open())

    passes.fuse(model.graph)
    if imported and options.kv_cache_dtype == "fp8":
        set_kv_scales(model.graph, imported.kv_scales)
    choosers = {
        qformat: _TARGETS[options.target](options.with_qformat(qformat), model.dims)
        for qformat in set(qformats.values())
    }

    def choose_format(matrix: str, role: Role, columns: int) -> WeightFormat:
        chooser = choosers[qformats[matrix]] if matrix in qformats else target
        return chooser.choose_format(precision.dtype, role, columns)

    assign_formats(model.graph, choose_format, notify)
    matrices = matrices_of(model.graph)
    outline = Outline(model.source, model.dims, matrices, model.text.files, imported is not None)
    return _Job(model, options, target, precision, limits, shares, destination, outline)


def _check_group_size(options: BuildOptions, dims: Dimensions) -> None:
    """Plain int4 falls back to int8 for a matrix that its groups do not divide, unless told."""
    size = options.awq_block_size or (32 if options.qformat == "int4_awq" else 1)
    widths = dims.column_counts
    if misfits := [str(width) for width in widths if width % size]:
        fitting = math.gcd(size, *widths)
        remedy = f"--awq-block-size {fitting}" if fitting >= 32 else "--qformat int8"
        raise BuildError(
            f"groups of {size} do not divide the model's matrices of {' and '.join(misfits)} "
            f"columns: use {remedy}"
        )


def _apply_calibration(job: _Job, tuning: Tuning) -> None:
    if (calibration := tuning.calibration) is not None:
        # A matrix that is raised to a more precise format is simply rounded, which is far quicker.
        kept = {name: x for name, x in calibration.inputs.items() if name not in tuning.qformats}
        apply_inputs(job.model.graph, kept)
        set_kv_scales(job.model.graph, calibration.kv_scales.get)
    elif job.options.needs_calibration and not job.outline.is_prequantized:
        raise BuildError(
            f"{job.options.qformat} needs calibration: build it with trtstack.quality.build_engine"
        )


def _lowering(
    job: _Job, tuning: Tuning, staging: Path, progress: Progress, notify: Notify
) -> Lowering:
    options, target, precision = job.options, job.target, job.precision
    writer = WeightWriter(
        target,
        precision.dtype,
        options.random_weights,
        partial(progress, "Packing weights"),
        notify,
    )
    if not isinstance(target, TensorRtTarget):
        return partial(flat_plans, writer, precision)
    name = job.model.source.model
    build = TensorRtBuild(
        target, precision, job.limits, name, options, tuning.flags, progress, notify
    )
    return partial(build.lower, writer, staging)


def _write(job: _Job, tuning: Tuning, progress: Progress, notify: Notify) -> None:
    model, options = job.model, job.options
    engine_dir.check_free_space(job.destination, job.outline.stored_bytes)
    kept, random = onnx_file_names(options), options.random_weights
    ranks = shard(model.graph, model.dims, job.shares)
    with engine_dir.staged(job.destination, durable=not random) as staging:
        lowering = _lowering(job, tuning, staging, progress, notify)
        digests = write_rank_files(staging, model.graph, ranks, lowering, progress, hold=random)
        for name, content in model.text.files.items():
            (staging / name).write_bytes(content)
            digests[name] = hashlib.sha256(content).hexdigest()
        files = {
            name: {"size": (staging / name).stat().st_size, "sha256": digest}
            for name, digest in digests.items()
        } | {name: {"size": (staging / name).stat().st_size, "optional": True} for name in kept}
        config = _describe(model, options, job.precision)
        config |= {"build_config": job.limits, "files": files}
        _write_config(staging, config)
        if tuning.assess is not None:
            _write_config(staging, config | tuning.assess(staging))
    progress("Writing the engine", 1, 1)


def _write_config(folder: Path, config: Json) -> None:
    (folder / engine_dir.CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n")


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
            "mapping": {"world_size": options.tp_size, "tp_size": options.tp_size, "pp_size": 1},
            "quantization": _describe_quantization(model.tensors, options),
        },
        "eos_token_ids": model.text.eos_token_ids,
    }


def _describe_quantization(tensors: Tensors, options: BuildOptions) -> Json:
    fields = {
        "quant_algo": None if options.qformat == "full_prec" else options.qformat,
        "kv_cache_quant_algo": None if options.kv_cache_dtype == "auto" else options.kv_cache_dtype,
    }
    if isinstance(tensors, QuantizedTensors):
        fields |= {"quant_algo": tensors.scheme.qformat, "quant_method": tensors.scheme.method}
    return fields
