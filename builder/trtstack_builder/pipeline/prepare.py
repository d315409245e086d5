"""The first half of a build: reads the small files, makes every check, and fuses the graph."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from trtstack_builder import passes
from trtstack_builder.checkpoint.source import Source, locate
from trtstack_builder.checkpoint.tensors import (
    Naming,
    RandomTensors,
    StoredTensors,
    Tensors,
    UntiedError,
)
from trtstack_builder.checkpoint.tokenizer import TextAssets, read_text_assets
from trtstack_builder.engine import directory
from trtstack_builder.engine.engine_file import Json
from trtstack_builder.engine.rank_files import (
    rank_file_names,
)
from trtstack_builder.errors import BuildError, Notify
from trtstack_builder.graph.splits import Share
from trtstack_builder.importers import find_scheme
from trtstack_builder.importers.fused import check_scheme, decode_misfits
from trtstack_builder.importers.tensors import QuantizedTensors
from trtstack_builder.models import find_family
from trtstack_builder.models.network import Dimensions, Network
from trtstack_builder.options import BuildOptions
from trtstack_builder.passes.formats import assign_formats
from trtstack_builder.passes.kv_cache import fit_kv_cache
from trtstack_builder.passes.shard_sizes import deal_shares, granularity_of
from trtstack_builder.pipeline.preview import BuildPreview, matrices_of
from trtstack_builder.quantize.calibration import Calibration
from trtstack_builder.quantize.formats import Role, WeightFormat
from trtstack_builder.targets.cpu.target import CpuTarget
from trtstack_builder.targets.cuda.target import CudaTarget
from trtstack_builder.targets.target import Precision, Target
from trtstack_builder.targets.tensorrt.engine import onnx_file_names
from trtstack_builder.targets.tensorrt.target import TensorRtTarget

_TARGETS: dict[str, Callable[[BuildOptions, Dimensions], Target]] = {
    "cpu": CpuTarget,
    "cuda": CudaTarget,
    "tensorrt": TensorRtTarget,
}
_TOKENS_PER_BLOCK = 32


@dataclass(frozen=True)
class Model:
    """A checkpoint as far as its small files describe it."""

    source: Source
    architecture: str
    dims: Dimensions
    graph: ir.Graph
    tensors: Tensors
    text: TextAssets


@dataclass(frozen=True)
class PreparedBuild:
    """A build that has passed its checks. Its graph is fused, and each matrix has a format."""

    model: Model
    options: BuildOptions
    target: Target
    precision: Precision
    limits: Json
    shares: list[Share]
    destination: Path
    preview: BuildPreview

    def fit_kv_cache(self, calibration: Calibration | None, notify: Notify) -> None:
        """Reads the attentions' weights, if the cache has 8 bits."""
        if self.options.random_weights:
            return
        tensors = self.model.tensors
        stored = tensors.kv_scales if isinstance(tensors, QuantizedTensors) else lambda name: None
        fit_kv_cache(self.model.graph, self.precision, stored, calibration or Calibration(), notify)


def preview(name: str | Path, output_dir: str | Path, options: BuildOptions) -> BuildPreview:
    """Makes every check that the small files allow, and neither fetches nor opens the weights.

    Under `--dtype auto` it takes them to be of 16 bits, so its sizes may be too small.
    """
    directory.check_destination(Path(output_dir).expanduser().resolve())
    source = locate(name, options.revision, options.tokenizer)
    return _prepare(source, output_dir, options, {}, lambda notice: None, opens=False).preview


def prepare(
    previewed: BuildPreview,
    output_dir: str | Path,
    options: BuildOptions,
    qformats: Mapping[str, str],
    notify: Notify,
) -> PreparedBuild:
    """Fetches the weights. The graph is made anew, as fusing must know which are quantized."""
    source = previewed.source
    try:
        return _prepare(source, output_dir, options, qformats, notify, opens=True)
    except UntiedError as error:
        notify(f"{error}: using both, as transformers does")
    source = replace(source, config=source.config.with_fields(tie_word_embeddings=False))
    return _prepare(source, output_dir, options, qformats, notify, opens=True)


def _prepare(
    source: Source,
    output_dir: str | Path,
    options: BuildOptions,
    qformats: Mapping[str, str],
    notify: Notify,
    *,
    opens: bool,
) -> PreparedBuild:
    destination = Path(output_dir).expanduser().resolve()
    model = _define(source, options, notify)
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
    directory.check_destination(destination, names)
    precision = target.precision(model.tensors.open() if opens else "float16")

    passes.fuse(model.graph)
    if imported and not opens:
        check_scheme(model.graph, imported, target)
    elif imported:
        decode_misfits(model.graph, imported, notify)
    choosers = {
        qformat: _TARGETS[options.target](options.with_qformat(qformat), model.dims)
        for qformat in set(qformats.values())
    }

    def choose_format(matrix: str, role: Role, columns: int) -> WeightFormat:
        chooser = choosers[qformats[matrix]] if matrix in qformats else target
        return chooser.choose_format(precision.dtype, role, columns)

    assign_formats(model.graph, choose_format, notify)
    matrices = matrices_of(model.graph, imported.scheme.element if imported else None)
    previewed = BuildPreview(
        source, model.architecture, model.dims, matrices, model.text.files, imported is not None
    )
    return PreparedBuild(model, options, target, precision, limits, shares, destination, previewed)


def _define(source: Source, options: BuildOptions, notify: Notify) -> Model:
    config = source.config
    family = find_family(config, notify, ignore_model_code=options.ignore_model_code)
    dims = family.read_dimensions(config, options.max_seq_len)
    tensors = _tensors(source, family.naming, options, notify)
    network = Network(dims, tensors, notify)
    graph = network.finish(family.define(network, config))
    source.note_adapter(notify)
    text = read_text_assets(source, dims.vocab_size, notify)
    return Model(source, family.architecture, dims, graph, tensors, text)


def _tensors(source: Source, naming: Naming, options: BuildOptions, notify: Notify) -> Tensors:
    scheme = find_scheme(source)
    if scheme is None:
        return (
            RandomTensors(source.config)
            if options.random_weights
            else StoredTensors(source, naming)
        )
    if options.random_weights:
        raise BuildError(
            "--random-weights cannot stand in for a quantized checkpoint: give the unquantized "
            "model's config, and --qformat"
        )
    return QuantizedTensors(source, naming, scheme, notify)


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


def _limits(options: BuildOptions, target: Target, dims: Dimensions) -> Json:
    max_seq_len = options.max_seq_len or dims.max_positions
    if max_seq_len > dims.max_positions:
        raise BuildError(
            f"--max-seq-len {max_seq_len} exceeds the model's {dims.max_positions} positions"
        )
    max_batch_size = options.max_batch_size or target.max_batch_size
    return {
        "max_seq_len": max_seq_len,
        "max_batch_size": max_batch_size,
        "max_num_tokens": options.max_num_tokens or max(target.max_num_tokens, max_batch_size),
        "tokens_per_block": options.tokens_per_block or _TOKENS_PER_BLOCK,
    }
