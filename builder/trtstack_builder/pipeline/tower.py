"""A vision tower's part of a build. It is a second program, in rank 0's file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder import passes
from trtstack_builder.checkpoint.small_files import SmallFiles
from trtstack_builder.checkpoint.source import Source
from trtstack_builder.checkpoint.tensors import RandomTensors, StoredTensors
from trtstack_builder.engine.engine_file import EngineFile, Json
from trtstack_builder.errors import BuildError, Notify
from trtstack_builder.models.family import Family
from trtstack_builder.models.network import Dimensions
from trtstack_builder.models.towers.network import (
    PATCH_PROJECTION,
    WIDTH_MULTIPLE,
    TowerNetwork,
)
from trtstack_builder.models.towers.vision import ReadVision, Tower, Vision
from trtstack_builder.operations import Linear
from trtstack_builder.operations.encoder_attention import EncoderAttention
from trtstack_builder.options import BuildOptions
from trtstack_builder.passes.formats import assign_formats
from trtstack_builder.passes.lowering import lower
from trtstack_builder.passes.rows import hoist_row_selection
from trtstack_builder.passes.shard import Rank
from trtstack_builder.pipeline.matrices import matrices_of
from trtstack_builder.quantize.formats import MatrixFormat, Role
from trtstack_builder.quantize.weight import ElementType
from trtstack_builder.targets.plan import lower_tower
from trtstack_builder.targets.target import Precision, Target
from trtstack_builder.targets.weights import WeightWriter

_ALL_PROCESSORS = "processor_config.json"
_PROCESSOR = "preprocessor_config.json"
_MOST_PATCHES, _LARGEST_PATCH, _LARGEST_MERGE = 1 << 18, 64, 16  # that the executor takes


@dataclass(frozen=True)
class PreparedTower:
    vision: Vision
    tower: Tower
    graph: ir.Graph
    dims: Dimensions  # the decoder's
    settings: Json  # `images` in config.json
    pixel_fields: Json
    sources: list[Path]  # the small files that it was read from

    @property
    def stored_bytes(self) -> int:
        return sum(matrix.stored_bytes for matrix in matrices_of(self.graph, None))

    @property
    def image_width(self) -> int:
        """Of the features that the decoder gets for a token."""
        return len(self.graph.outputs) * self.dims.hidden_size

    def choose_formats(
        self, target_of: Callable[[BuildOptions], Target], options: BuildOptions, dtype: ElementType
    ) -> None:
        """A tower is bound by arithmetic, so only the CPU's int8 would make it faster."""
        in_int8 = options.target == "cpu" and options.qformat != "full_prec"
        target = target_of(BuildOptions(options.target, qformat="int8" if in_int8 else "full_prec"))
        [first] = (node for node in Linear.all_in(self.graph) if node.name == PATCH_PROJECTION)

        def choose(matrix: str, role: Role, columns: int) -> MatrixFormat:
            is_first = matrix == first.weight.name
            return MatrixFormat(dtype) if is_first else target.choose_format(dtype, role, columns)

        assign_formats(self.graph, choose, lambda notice: None)
        for node in EncoderAttention.all_in(self.graph):
            node.in_int16 = int(in_int8)

    def write(self, writer: WeightWriter, precision: Precision, file: EngineFile) -> Json:
        """Returns its plan."""
        vision, tower = self.vision, self.tower
        [weights] = writer.write(self.graph, [Rank(self.graph, self.dims, range(0), {})], [file])
        pixel_width = g.width_of(self.graph[0].outputs[0])
        fields = {
            "patch_size": vision.patch_size,
            "merge_size": vision.merge_size,
            "max_tokens": vision.max_tokens,
            "token": vision.token,
            "pixel_width": pixel_width,
            **self.pixel_fields,
            "table_kind": tower.table_kind,
            "table_side": tower.table_side,
            "table": file.add(tower.table.numpy()),
        }
        plan = lower_tower(self.graph, precision, weights, file, vision.merge_size**2)
        return {"tower": fields, "image_width": pixel_width + tower.table.columns, **plan}


def prepare_tower(
    source: Source,
    family: Family,
    dims: Dimensions,
    options: BuildOptions,
    notify: Notify,
    *,
    opens: bool,
    pools: bool,
) -> PreparedTower | None:
    """A tower that cannot be built is left out with a notice, unless the user has asked for one."""
    most = options.max_image_tokens
    if family.vision is None and most:
        raise BuildError(f"--max-image-tokens is not for {family.architecture}: it takes no images")
    if pools and most:
        raise BuildError("--max-image-tokens is not for an engine that embeds or scores")
    if family.vision is None or pools or most == 0:
        return None
    if opens and not options.random_weights:
        source.weight_files()  # a download that fails is no fault of the tower's
    try:
        tower = _prepare(source, family.vision, dims, options, opens)
    except BuildError as error:
        if most:
            raise
        notify(f"the vision tower is left out: {error}")
        return None
    if tower.vision.notice:
        notify(tower.vision.notice)
    return tower


def _prepare(
    source: Source, read: ReadVision, dims: Dimensions, options: BuildOptions, opens: bool
) -> PreparedTower:
    if options.target == "tensorrt":
        raise BuildError("the tensorrt target takes no images, but --target cuda does")
    if dims.hidden_size % WIDTH_MULTIPLE:
        raise BuildError(f"images need a hidden size that is a multiple of {WIDTH_MULTIPLE}")
    files = SmallFiles(source.folder_with(_ALL_PROCESSORS, _PROCESSOR))
    processor = files.json(_ALL_PROCESSORS).section("image_processor")
    if not (processor := processor if processor.fields else files.json(_PROCESSOR)).fields:
        raise BuildError(f"the checkpoint has no {_PROCESSOR}")
    vision = read(source.config, processor, options.max_image_tokens)
    _check_sizes(vision, dims)
    random = options.random_weights
    tensors = RandomTensors(source.config) if random else StoredTensors(source, vision.naming)
    network = TowerNetwork(dims, tensors)
    tower = vision.define(network)
    graph = network.finish_with(tower.features)
    settings, pixel_fields = vision.settings(), vision.pixel_fields()
    if opens:
        tensors.open()
    lower(graph)
    for fusion in passes.FUSIONS:
        if fusion is not hoist_row_selection:  # it selects none
            fusion(graph)
    return PreparedTower(vision, tower, graph, dims, settings, pixel_fields, files.read)


def _check_sizes(vision: Vision, dims: Dimensions) -> None:
    for what, value, most in (
        ("patch size", vision.patch_size, _LARGEST_PATCH),
        ("number of patches along a token's side", vision.merge_size, _LARGEST_MERGE),
        ("number of an image's patches", vision.max_tokens * vision.merge_size**2, _MOST_PATCHES),
        ("image token", max(vision.token, vision.layout["token"]), dims.vocab_size - 1),
    ):
        if value > most:
            raise BuildError(f"the {what} is {value}, but can be at most {most}")
