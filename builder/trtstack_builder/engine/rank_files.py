"""Writes the rankN.engine of every rank, side by side, so that each matrix is read only once."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from trtstack_builder.engine.engine_file import EngineFile, HollowFile, Json
from trtstack_builder.engine.sources import record_sources
from trtstack_builder.errors import Notify, Progress
from trtstack_builder.options import BuildOptions
from trtstack_builder.passes.shard import Rank, shard
from trtstack_builder.pipeline.prepare import PreparedBuild
from trtstack_builder.targets.hollow_weights import HollowWriter
from trtstack_builder.targets.plan import lower
from trtstack_builder.targets.tensorrt.engine import TensorRtBuild
from trtstack_builder.targets.tensorrt.target import TensorRtTarget
from trtstack_builder.targets.weights import WeightWriter, without_none


def rank_file_names(options: BuildOptions) -> list[str]:
    return [f"rank{rank}.engine" for rank in range(options.tp_size)]


def write_rank_files(
    build: PreparedBuild, folder: Path, flags: Sequence[str], progress: Progress, notify: Notify
) -> dict[str, str]:
    """Returns the SHA-256 of each file, by name. `flags` are those of the build's `Tuning`."""
    graph, target, precision = build.graph, build.target, build.precision
    names, random = rank_file_names(build.options), build.options.random_weights
    ranks, packing = shard(graph, build.dims, build.shares), partial(progress, "Packing weights")
    writer = WeightWriter(target, precision.dtype, random, packing, notify)
    if build.hollow is not None:
        writer = HollowWriter(**vars(writer), scheme=build.hollow.imported)
    with ExitStack() as stack:
        opened = [stack.enter_context((folder / name).open("w+b")) for name in names]
        files = [(HollowFile if build.hollow else EngineFile)(file, hold=random) for file in opened]
        if isinstance(target, TensorRtTarget):
            tensorrt = TensorRtBuild(build, target, flags, progress, notify)
            plans = tensorrt.lower(writer, folder, ranks, files)
        else:
            parts = zip(ranks, writer.write(graph, ranks, files), files, strict=True)
            plans = [lower(rank.graph, rank.dims, precision, own, f) for rank, own, f in parts]
            for plan, rank, file in zip(plans, ranks, files, strict=True):
                if build.head is not None:
                    plan["draft_head"] = build.head.plan_fields(rank.graph)
                if build.pooling is None:  # only requests that generate take adapters
                    start = plan.get("draft_head", {}).get("first_operation")
                    plan["sources"] = record_sources(graph, rank, build.naming, file, start)
        if tower := build.tower:
            writer = replace(writer, progress=partial(progress, "Packing the vision tower"))
            plans = [plan | {"image_width": tower.image_width} for plan in plans]
            plans[0]["programs"] = {"vision": tower.write(writer, precision, files[0])}
        progress("Writing the engine", 0, 1)
        shared = {
            "inputs": [value.name for value in graph.inputs],
            "outputs": {"pooled" if build.pooling else "logits": graph.outputs[0].name},
        } | without_none({"max_short_length": build.dims.max_short_length})
        return {
            name: files[i].finish({"target": target.name} | plans[i] | shared | _place_of(i, ranks))
            for i, name in enumerate(names)
        }


def _place_of(index: int, ranks: Sequence[Rank]) -> Json:
    if len(ranks) == 1:
        return {}
    tokens = ranks[index].vocabulary
    return {
        "rank": index,
        "world_size": len(ranks),
        "first_logit": tokens.start,
        "num_logits": len(tokens),
    }
