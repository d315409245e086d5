"""Writes the rankN.engine of every rank, side by side, so that each matrix is read only once."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import onnx_ir as ir

from trtstack_builder.engine.engine_file import EngineFile, Json
from trtstack_builder.errors import Progress
from trtstack_builder.passes.shard import Rank
from trtstack_builder.targets.plan import lower
from trtstack_builder.targets.target import Precision
from trtstack_builder.targets.weights import WeightWriter, without_none

# Fills the files' data sections from the whole model's graph, and returns a plan for each rank.
Lowering = Callable[[ir.Graph, Sequence[Rank], Sequence[EngineFile]], list[Json]]


def rank_file_names(tp_size: int) -> list[str]:
    return [f"rank{rank}.engine" for rank in range(tp_size)]


def flat_plans(
    writer: WeightWriter,
    precision: Precision,
    graph: ir.Graph,
    ranks: Sequence[Rank],
    files: Sequence[EngineFile],
) -> list[Json]:
    """The cpu and cuda targets' lowering."""
    weights = writer.write(graph, ranks, files)
    return [
        {"target": writer.target.name} | lower(rank.graph, rank.dims, precision, own, file)
        for rank, own, file in zip(ranks, weights, files, strict=True)
    ]


def write_rank_files(
    folder: Path,
    graph: ir.Graph,
    ranks: Sequence[Rank],
    lowering: Lowering,
    progress: Progress,
    *,
    hold: bool,
) -> dict[str, str]:
    """Returns the SHA-256 of each file, by name. `hold` is EngineFile's."""
    names = rank_file_names(len(ranks))
    with ExitStack() as stack:
        opened = [stack.enter_context((folder / name).open("w+b")) for name in names]
        files = [EngineFile(file, hold=hold) for file in opened]
        plans = lowering(graph, ranks, files)
        progress("Writing the engine", 0, 1)
        shared = {
            "inputs": [value.name for value in graph.inputs],
            "outputs": {"logits": graph.outputs[0].name},
        } | without_none({"max_short_length": ranks[0].dims.max_short_length})
        return {
            name: files[index].finish(plans[index] | shared | _place_of(index, ranks))
            for index, name in enumerate(names)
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
