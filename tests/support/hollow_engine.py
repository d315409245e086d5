"""A cuda engine with a model's true plan and sizes, whose weights are a hole in a sparse file."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder import BuildOptions
from trtstack_builder import graph as g
from trtstack_builder.checkpoint.source import locate
from trtstack_builder.engine.config import describe_engine, write_config
from trtstack_builder.engine.engine_file import FORMAT_VERSION, Json, constant_of
from trtstack_builder.passes.formats import format_of
from trtstack_builder.passes.shard import Rank, shard
from trtstack_builder.pipeline.prepare import PreparedBuild, prepare
from trtstack_builder.quantize.formats import NUMPY_TYPES, MatrixFormat
from trtstack_builder.quantize.weight import QuantizedWeight
from trtstack_builder.targets.arena import align
from trtstack_builder.targets.plan import lower

_DATA_OFFSET = 4096
_SAMPLE_ROWS = 16  # every layout is made of such fragments


class _Hole:
    """Counts a data section's bytes, in place of an EngineFile."""

    size = 0

    def add(self, array: NDArray[Any], copies: int = 1) -> Json:
        constant = constant_of(array, self.size) | {"size": array.nbytes * copies}
        self.size += align(array.nbytes * copies)
        return constant


def write_hollow_engine(config: Json, folder: Path, **options: Any) -> Path:
    """`config` is a dense model's config.json, and `options` are fields of BuildOptions."""
    (folder / "config.json").write_text(json.dumps(config))
    settings = BuildOptions(target="cuda", random_weights=True, **options)
    engine = folder / "engine"
    prepared = prepare(locate(folder, None), settings, {}, lambda notice: None)
    engine.mkdir()
    files = {}
    for index, rank in enumerate(shard(prepared.graph, prepared.dims, prepared.shares)):
        path = engine / f"rank{index}.engine"
        _write_rank(prepared, rank, index, path)
        files[path.name] = {"size": path.stat().st_size, "sha256": ""}
    write_config(engine, describe_engine(prepared, files, {}))
    return engine


def _write_rank(prepared: PreparedBuild, rank: Rank, index: int, path: Path) -> None:
    hole: Any = _Hole()
    weights = {
        name: _describe(prepared, format_of(prepared.graph.initializers[name]), *dims, hole)
        for name, value in rank.graph.initializers.items()
        if len(dims := g.parameter_of(value).dims) == 2
    }
    plan = lower(rank.graph, rank.dims, prepared.precision, weights, hole) | {
        "target": "cuda",
        "rank": index,
        "world_size": len(prepared.shares),
        "first_logit": rank.vocabulary.start,
        "num_logits": len(rank.vocabulary),
    }
    text = json.dumps(plan).encode()
    sections = (_DATA_OFFSET, hole.size, _DATA_OFFSET + hole.size, len(text))
    with path.open("wb") as file:
        file.write(struct.pack("<8sIIQQQQ", b"TRTSTACK", FORMAT_VERSION, 0, *sections))
        file.seek(_DATA_OFFSET + hole.size)
        file.write(text)


def _describe(
    prepared: PreparedBuild, fmt: MatrixFormat, rows: int, columns: int, hole: _Hole
) -> Json:
    """The target packs a few rows, and the whole matrix takes a multiple of their bytes."""
    rows += -rows % fmt.row_multiple
    group_size = fmt.group_size or columns
    codes = NUMPY_TYPES["int8" if fmt.element == "int4" else fmt.element]
    scales = np.ones((_SAMPLE_ROWS, columns // group_size), np.float32) if fmt.is_scaled else None
    sample = QuantizedWeight(fmt.element, np.zeros((_SAMPLE_ROWS, columns), codes), scales)
    packed = prepared.target.pack(sample, prepared.precision.dtype)
    arrays = {"data": packed.data, "scales": packed.scales}
    return {
        "rows": rows,
        "columns": columns,
        "element": fmt.element,
        "group_size": group_size,
        "layout": packed.layout,
        "activations": fmt.activations,
    } | {name: hole.add(a, rows // _SAMPLE_ROWS) for name, a in arrays.items() if a is not None}
