"""The first half of a build: reads the small files, makes every check, and fuses the graph."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtstack_builder import passes
from trtstack_builder.checkpoint.merged import MergedTensors
from trtstack_builder.checkpoint.pooling import Pooling
from trtstack_builder.checkpoint.source import Source
from trtstack_builder.checkpoint.tensors import (
    Naming,
    RandomTensors,
    StoredTensors,
    Tensors,
    UntiedError,
)
from trtstack_builder.checkpoint.tokenizer import TextAssets, read_text_assets
from trtstack_builder.engine.engine_file import Json
from trtstack_builder.errors import BuildError, Notify
from trtstack_builder.graph.splits import Share, split_of
from trtstack_builder.heads.head import Head
from trtstack_builder.heads.mtp import Mtp
from trtstack_builder.heads.trained import TrainedHead
from trtstack_builder.importers import find_scheme
from trtstack_builder.importers.fused import check_scheme, decode_misfits, said_to_be_quantized
from trtstack_builder.importers.scheme import Scheme
from trtstack_builder.importers.tensors import QuantizedTensors
from trtstack_builder.models import find_family
from trtstack_builder.models.network import Dimensions, Network
from trtstack_builder.models.pooling import PoolingNetwork, family_config, without_head
from trtstack_builder.options import FP4_QFORMATS, BuildOptions
from trtstack_builder.passes.formats import assign_formats
from trtstack_builder.passes.kv_cache import fit_kv_cache
from trtstack_builder.passes.shard_sizes import deal_shares, granularity_of
from trtstack_builder.pipeline.matrices import Matrix, matrices_of
from trtstack_builder.pipeline.pooling import (
    check_pooling_options,
    find_pooling,
    pooling_limits,
    round_attention,
    with_pooling_files,
)
from trtstack_builder.pipeline.tower import PreparedTower, prepare_tower
from trtstack_builder.quantize.calibration import Calibration
from trtstack_builder.quantize.formats import MatrixFormat, Role
from trtstack_builder.targets.cpu.target import CpuTarget
from trtstack_builder.targets.cuda.target import CudaTarget
from trtstack_builder.targets.target import Precision, Target
from trtstack_builder.targets.tensorrt.refusals import refuse_what_is_lacking
from trtstack_builder.targets.tensorrt.target import TensorRtTarget

_TARGETS: dict[str, Callable[[BuildOptions, Dimensions], Target]] = {
    "cpu": CpuTarget,
    "cuda": CudaTarget,
    "tensorrt": TensorRtTarget,
}
_TOKENS_PER_BLOCK = 32
_PUBLISHED_ROLES: tuple[Role, ...] = ("linear", "expert")  # whose codes a checkpoint keeps


@dataclass(frozen=True)
class Hollow:
    """Marks a build that is only laid out, for its sizes."""

    imported: Scheme | None  # the checkpoint's, unless the real build would have random weights too


@dataclass(frozen=True)
class PreparedBuild:
    """A build that has passed its checks. Its graph is fused, and each matrix has a format."""

    source: Source
    architecture: str
    dims: Dimensions
    graph: ir.Graph
    tensors: Tensors
    text: TextAssets
    options: BuildOptions
    target: Target
    precision: Precision
    shares: list[Share]
    limits: Json  # config.json's build_config
    matrices: tuple[Matrix, ...]
    scheme: Scheme | None  # the checkpoint's, which random weights follow too
    naming: Naming
    hollow: Hollow | None = None
    pooling: Pooling | None = None  # of an engine that embeds or scores
    tower: PreparedTower | None = None
    head: Head | None = None  # that drafts; its operations end the graph

    @property
    def is_prequantized(self) -> bool:
        return isinstance(self.tensors, QuantizedTensors)

    @property
    def stored_bytes(self) -> int:
        tower = self.tower.stored_bytes if self.tower else 0
        return sum(matrix.stored_bytes for matrix in self.matrices) + tower

    def fit_kv_cache(self, calibration: Calibration | None, notify: Notify) -> None:
        """Reads the attentions' weights, if the cache has 8 bits."""
        if self.options.random_weights:
            return
        tensors = self.tensors
        stored = tensors.kv_scales if isinstance(tensors, QuantizedTensors) else lambda name: None
        fit_kv_cache(self.graph, self.precision, stored, calibration or Calibration(), notify)


def preview(source: Source, options: BuildOptions) -> PreparedBuild:
    """Makes every check that the small files allow. The graph's weights cannot be read.

    Under `--dtype auto` it takes them to be of 16 bits, so its sizes may be too small.
    """
    return _prepare(source, options, {}, lambda notice: None, opens=False)


def prepare(
    source: Source, options: BuildOptions, qformats: Mapping[str, str], notify: Notify
) -> PreparedBuild:
    """Fetches the weights. The graph is made anew, as fusing must know which are quantized."""
    try:
        return _prepare(source, options, qformats, notify, opens=True)
    except UntiedError as error:
        notify(f"{error}: using both, as transformers does")
    source = replace(source, config=source.config.with_fields(tie_word_embeddings=False))
    return _prepare(source, options, qformats, notify, opens=True)


def prepare_for_sizes(source: Source, options: BuildOptions) -> PreparedBuild:
    """Reads the config alone. Random weights stand in, in the formats that the build would give."""
    scheme = None if options.random_weights else find_scheme(source)
    random, hollow = replace(options, random_weights=True), Hollow(scheme)
    prepared = _prepare(source, random, {}, lambda notice: None, opens=True, hollow=hollow)
    return replace(prepared, hollow=hollow)


def _prepare(
    source: Source,
    options: BuildOptions,
    qformats: Mapping[str, str],
    notify: Notify,
    opens: bool,
    hollow: Hollow | None = None,
) -> PreparedBuild:
    pooling, template = find_pooling(source, options)
    named = family_config(source.config, pooling) if pooling else source.config
    family = find_family(named, notify, ignore_model_code=options.ignore_model_code)
    dims = family.read_dimensions(source.config, options.max_seq_len)
    if pooling:
        check_pooling_options(options, dims)
        family = replace(family, naming=without_head(family.naming, pooling))
    tower = prepare_tower(source, family, dims, options, notify, opens=opens, pools=bool(pooling))
    dims = replace(dims, images=tower.vision.use) if tower else dims
    is_overruled = options.random_weights and options.qformat != "full_prec"
    scheme = None if is_overruled and not (hollow and hollow.imported) else find_scheme(source)
    mtp = Mtp.of(family, source.config) if options.mtp else None
    tensors = _tensors(
        source, mtp.naming(family.naming) if mtp else family.naming, scheme, options, notify
    )
    merged = tensors if isinstance(tensors, MergedTensors) else None
    how = {"unties_head": bool(merged and merged.unties_head), "is_hollow": bool(hollow)}
    network = (
        PoolingNetwork(dims, tensors, notify, pooling, **how)
        if pooling
        else Network(dims, tensors, notify, **how)
    )
    graph = network.finish(family.define(network, source.config))
    if merged:
        merged.check(pools=bool(pooling))
    head = mtp.append_to(network) if mtp else None
    source.note_adapter(notify)
    text = (
        TextAssets({}, [], {}, []) if hollow else read_text_assets(source, dims.vocab_size, notify)
    )

    imported = tensors if isinstance(tensors, QuantizedTensors) else None
    if dims.latent:
        scheme = _with_wide_cache(scheme, options, notify)
    if scheme is not None:
        options = scheme.resolve(options)
    else:
        _check_group_size(options, dims)
    qformat = options.qformat if scheme is None else scheme.qformat_of("linear")
    if options.fp4_inputs and qformat not in FP4_QFORMATS:
        raise BuildError(f"--fp4-inputs is for nvfp4 and mxfp4 weights, not {qformat}")
    # Making these refuses a format that the target lacks.
    like_published = {
        role: _TARGETS[options.target](scheme.options_like(options, role), dims)
        for role in _PUBLISHED_ROLES
        if scheme is not None
    }
    target = _TARGETS[options.target](options, dims)
    limits = _limits(options, target, dims)
    if pooling:
        limits = pooling_limits(limits, options, dims, pooling)
        text = with_pooling_files(text, pooling, template)
    granularity = granularity_of(target, dims, options, is_prequantized=bool(scheme))
    has_act_order = scheme is not None and scheme.input_transform == "act-order"
    has_mlp = any(split_of(matrix).inputs == ("mlp",) for matrix in graph.initializers.values())
    dealt = dims if has_mlp else replace(dims, intermediate_size=0)
    shares = deal_shares(dealt, granularity, options, has_act_order)

    trained = None
    if options.draft_head is not None:
        is_random = options.random_weights
        trained = TrainedHead(options.draft_head, family.architecture, dims, is_random=is_random)
        _check_head_sizes(options, trained.dims)

    precision = target.precision(tensors.open() if opens else "float16")
    if trained is not None:  # only now can it see whether it may share the model's matrices
        head = trained.append_to(network, opens=opens, has_mlp=has_mlp)
    passes.fuse(graph)
    round_attention(graph, precision)
    if isinstance(target, TensorRtTarget):
        refuse_what_is_lacking(graph)
    if imported and not opens:
        check_scheme(graph, imported, target)
    elif imported:
        decode_misfits(graph, imported, notify)
    choosers = {
        qformat: _TARGETS[options.target](options.with_qformat(qformat), dims)
        for qformat in set(qformats.values())
    }
    stand_ins = (
        said_to_be_quantized(graph, scheme, family.naming) if scheme and not imported else set()
    )

    def choose_format(matrix: str, role: Role, columns: int) -> MatrixFormat:
        if matrix in stand_ins:
            return like_published[role].choose_format(precision.dtype, role, columns)
        chooser = choosers[qformats[matrix]] if matrix in qformats else target
        return chooser.choose_format(precision.dtype, role, columns)

    assign_formats(graph, choose_format, notify)
    if tower:
        tower.choose_formats(lambda own: _TARGETS[own.target](own, dims), options, precision.dtype)
    matrices = matrices_of(graph, scheme.element_of if scheme and imported else None)
    model = source, family.architecture, dims, graph, tensors, text
    return PreparedBuild(
        *model,
        options,
        target,
        precision,
        shares,
        limits,
        matrices,
        scheme,
        family.naming,
        pooling=pooling,
        tower=tower,
        head=head,
    )


def _tensors(
    source: Source, naming: Naming, scheme: Scheme | None, options: BuildOptions, notify: Notify
) -> Tensors:
    if options.random_weights:
        return RandomTensors(source.config)
    if source.adapter is not None:
        if scheme is not None:
            raise BuildError(
                f"an adapter cannot be merged into {source.files.name}, which is quantized: build "
                "that, and give its engine the adapter as it runs"
            )
        return MergedTensors(StoredTensors(source, naming), source.adapter.path, naming)
    if scheme is None:
        return StoredTensors(source, naming)
    return QuantizedTensors(source, naming, scheme, notify)


def _with_wide_cache(scheme: Scheme | None, options: BuildOptions, notify: Notify) -> Scheme | None:
    """No kernel keeps a latent cache in 8 bits."""
    if options.kv_cache_dtype != "auto":
        raise BuildError(
            f"--kv-cache-dtype {options.kv_cache_dtype} is not supported with latent attention: "
            "leave it out"
        )
    if scheme is None or not scheme.has_fp8_cache:
        return scheme
    notify("the checkpoint is calibrated for an FP8 KV cache, but a latent one is not quantized")
    return replace(scheme, has_fp8_cache=False)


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


def _check_head_sizes(options: BuildOptions, dims: Dimensions) -> None:
    try:
        _TARGETS[options.target](options, dims)
        _check_group_size(options, dims)
    except BuildError as error:
        raise BuildError(str(error).replace("the model's", "the draft head's")) from None


def _limits(options: BuildOptions, target: Target, dims: Dimensions) -> Json:
    max_seq_len = options.max_seq_len or dims.max_positions
    if max_seq_len > dims.max_positions:
        raise BuildError(
            f"--max-seq-len {max_seq_len} exceeds the model's {dims.max_positions} positions"
        )
    max_batch_size = options.max_batch_size or target.max_batch_size
    tokens_per_block = options.tokens_per_block or _TOKENS_PER_BLOCK
    if options.target != "cpu" and dims.chunk_size % tokens_per_block:
        raise BuildError(
            f"the model's attention_chunk_size is {dims.chunk_size}, but the {target.name} target "
            f"needs a multiple of --tokens-per-block, {tokens_per_block}"
        )
    # A full batch, beside an image that cannot be cut.
    least_tokens = max_batch_size + (dims.images.lookahead if dims.images else 0)
    return {
        "max_seq_len": max_seq_len,
        "max_batch_size": max_batch_size,
        "max_num_tokens": options.max_num_tokens or max(target.max_num_tokens, least_tokens),
        "tokens_per_block": tokens_per_block,
    }
