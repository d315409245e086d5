"""How large an engine will be, from the checkpoint's small files alone."""

import dataclasses
import io
import json

from trtstack_builder.engine.engine_file import EngineFile
from trtstack_builder.passes.shard import shard
from trtstack_builder.pipeline.prepare import PreparedBuild, prepare
from trtstack_builder.targets.plan import lower
from trtstack_builder.targets.weights import WeightWriter


def least_engine_bytes(previewed: PreparedBuild) -> int:
    """All but config.json and what calibration adds to the plans: some kilobytes.

    It lays out random weights, and writes nothing. Of what TensorRT adds, nothing is known.
    """
    text = sum(map(len, previewed.text.files.values()))
    if previewed.options.target == "tensorrt":
        return text + previewed.stored_bytes
    options = dataclasses.replace(previewed.options, random_weights=True)
    build = prepare(previewed.source, options, {}, lambda notice: None)
    ranks, precision = shard(build.graph, build.dims, build.shares), build.precision
    files = [EngineFile(io.BytesIO(), hold=True) for _ in ranks]
    writer = WeightWriter(build.target, precision.dtype, True, lambda *_: None, lambda _: None)
    parts = zip(ranks, writer.write(build.graph, ranks, files), files, strict=True)
    plans = [lower(rank.graph, rank.dims, precision, own, file) for rank, own, file in parts]
    if build.tower:
        plans.append(build.tower.write(writer, precision, files[0]))
    spelled = sum(len(json.dumps(plan, separators=(",", ":"))) for plan in plans)
    return text + spelled + sum(file.size for file in files)
