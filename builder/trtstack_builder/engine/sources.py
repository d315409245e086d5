"""Records where each of the checkpoint's matrices went in a rank's plan, for adapters to follow.

docs/internals/engine-format.md describes the record.
"""

import json
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.engine.engine_file import EngineFile, Json
from trtstack_builder.graph.parameter import Origin
from trtstack_builder.operations import Embedding, Experts, Linear, Operation, operations_in
from trtstack_builder.passes.shard import Rank
from trtstack_builder.passes.shard_cuts import ColumnCut, RowCut

_HEAD = "lm_head.weight"


def record_sources(
    whole: ir.Graph, rank: Rank, naming: Naming, file: EngineFile, head_start: int | None
) -> Json:
    """Adds the record to the file, and returns it as a constant. A draft head takes no adapter."""
    operations = list(operations_in(rank.graph))[:head_start]
    recorder = _Recorder(whole, rank, file)
    matrices = [
        {"operation": operation, "matrix": index, **entry}
        for operation, node in enumerate(operations)
        for index, matrix in enumerate(_adaptable_matrices(node))
        if (entry := recorder.describe(node, str(matrix.name)))
    ]
    record = {
        "optional_prefix": naming.optional_prefix,
        "renames": naming.renames,
        "interleaved": naming.stacking.interleaved,
        "transposed": naming.stacking.transposed,
        "shapes": recorder.shapes,
        "matrices": matrices,
        "unadaptable": _unadaptable(operations),
    }
    return file.add(np.frombuffer(json.dumps(record, separators=(",", ":")).encode(), np.uint8))


def _adaptable_matrices(node: Operation) -> Sequence[ir.Value]:
    if isinstance(node, Linear):
        return [node.weight]
    if isinstance(node, Experts):
        return node.matrices
    return [node.table] if isinstance(node, Embedding) else []


def _unadaptable(operations: Sequence[Operation]) -> list[str]:
    return sorted(
        {
            name
            for node in operations
            for value in {*node.inputs} - {*_adaptable_matrices(node)}
            if g.is_matrix(value)
            for name in g.parameter_of(value).sources
        }
    )


class _Recorder:
    def __init__(self, whole: ir.Graph, rank: Rank, file: EngineFile) -> None:
        self._whole, self._rank, self._file = whole, rank, file
        self._constants: dict[bytes, Json] = {}
        self.shapes: dict[str, tuple[int, int]] = {}

    def describe(self, node: Operation, name: str) -> Json | None:
        parameter = g.parameter_of(self._whole.initializers[name])
        if (origin := parameter.origin()) is None:
            return None
        entry: Json = {"weight": name}
        cut, column_factors = self._rank.cuts.get(name), origin.column_factors
        if isinstance(cut, RowCut):
            origin = origin.with_rows(cut.rows())
        elif isinstance(cut, ColumnCut):
            columns = np.arange(cut.columns.start, cut.columns.stop)
            read = parameter.prequantized if cut.is_presorted else None
            if read is not None and (order := read().permutation) is not None:
                columns[:] = order[columns]
            entry["columns"] = self._indices(columns)
            column_factors = None if column_factors is None else column_factors[columns]
        for field, factors in (("row", origin.row_factors), ("column", column_factors)):
            if factors is not None:
                entry[f"{field}_factors"] = self._file.add(np.asarray(factors, np.float32))
        is_head = isinstance(node, Linear) and node.is_head  # whose matrix may be the embedding's
        return entry | {"rows": self._rows(origin, parameter.columns, _HEAD if is_head else None)}

    def _rows(self, origin: Origin, columns: int, renamed: str | None) -> list[Json]:
        rows, first = [], 0
        for name, count in origin.tensors:
            own = np.flatnonzero((origin.rows >= first) & (origin.rows < first + count))
            self.shapes[renamed or name] = count, columns
            if len(own):
                spans = {"from": self._indices(origin.rows[own] - first), "to": self._indices(own)}
                rows.append({"source": renamed or name, **spans})
            first += count
        return rows

    def _indices(self, indices: NDArray[np.integer]) -> list[int] | Json:
        """The arguments of a range, or else a constant."""
        first, step = int(indices[0]), int(indices[1] - indices[0]) if len(indices) > 1 else 1
        if step > 0 and (np.diff(indices) == step).all():
            return [first, int(indices[-1]) + 1, step]
        narrow = indices.astype(np.int32)
        if (key := narrow.tobytes()) not in self._constants:
            self._constants[key] = self._file.add(narrow)
        return self._constants[key]
