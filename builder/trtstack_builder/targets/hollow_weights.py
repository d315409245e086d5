"""Gives a cuda engine's matrices their true sizes, from a few packed rows of each."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import Parameter
from trtstack_builder.graph.splits import split_of
from trtstack_builder.importers.scheme import Scheme
from trtstack_builder.operations import role_of
from trtstack_builder.passes.formats import format_of
from trtstack_builder.passes.shard import Rank
from trtstack_builder.passes.shard_cuts import ColumnCut
from trtstack_builder.quantize.matrix import quantize_sample
from trtstack_builder.quantize.weight import QuantizedWeight
from trtstack_builder.targets.cuda.packing import ROW_MULTIPLE
from trtstack_builder.targets.weights import WeightWriter, _Packed, _Parts

_BY_COLUMN = ("permutation", "pre_quant_scale")  # the other arrays grow with the rows


@dataclass(frozen=True)
class HollowWriter(WeightWriter):
    """Its arrays have a size, and take no memory."""

    scheme: Scheme | None  # of the checkpoint, whose matrices bring more than their formats tell

    def _pack_samples(
        self, matrices: Sequence[ir.Value], ranks: Sequence[Rank], threads: Executor
    ) -> Iterator[_Parts]:
        known: dict[object, _Packed] = {}

        def part_of(matrix: ir.Value, rank: Rank) -> _Packed:
            name, whole = str(matrix.name), g.parameter_of(matrix)
            rows = g.parameter_of(rank.graph.initializers[name]).rows
            if rank is ranks[-1] or rows == whole.rows:  # the last takes the rows that pad a table
                rows += -whole.rows % format_of(matrix).row_multiple
            cut = cut if isinstance(cut := rank.cuts.get(name), ColumnCut) else None
            kind = rows, whole.columns, cut, format_of(matrix), role_of(matrix), split_of(matrix)
            if kind not in known:
                known[kind] = self._hollow(matrix, rows, cut)
            return known[kind]

        for matrix in matrices:
            holders = (
                pair for pair in enumerate(ranks) if matrix.name in pair[1].graph.initializers
            )
            yield [(index, part_of(matrix, rank)) for index, rank in holders]

    def _hollow(self, matrix: ir.Value, rows: int, cut: ColumnCut | None) -> _Packed:
        whole, fmt = g.parameter_of(matrix), format_of(matrix)
        few = Parameter(str(matrix.name), (ROW_MULTIPLE, whole.columns), whole.read_rows)
        sample = quantize_sample(few, dataclasses.replace(fmt, row_multiple=1))
        if self.scheme and fmt.is_scaled and role_of(matrix) in ("linear", "expert"):
            sample = _as_published(sample, self.scheme, bool(split_of(matrix).inputs))
        sample = sample if cut is None else cut.apply(sample, self.dtype)
        if self.scheme and sample.scales is not None:
            sample = self.target.adopt(sample, self.dtype, role_of(matrix))
        packed = self._pack(matrix, sample, None)
        arrays = {
            name: array
            if name in _BY_COLUMN
            else np.broadcast_to(np.zeros((), array.dtype), array.size * rows // ROW_MULTIPLE)
            for name, array in packed.arrays.items()
        }
        return _Packed(packed.fields | {"rows": rows}, arrays, None)


def _as_published(weight: QuantizedWeight, scheme: Scheme, ends_block: bool) -> QuantizedWeight:
    """Only a block's last matrix keeps a pre_quant_scale: the others' are folded into norms."""
    assert weight.scales is not None
    scales = weight.scales
    if weight.element == "int8" and scheme.group_size:
        scales = scales[:, :1].repeat(weight.columns // scheme.group_size, axis=1)
    is_permuted = scheme.input_transform == "act-order"
    is_smoothed = scheme.input_transform == "pre_quant_scale" and ends_block
    return dataclasses.replace(
        weight,
        scales=scales,
        zero_points=np.ones(scales.shape, np.int8) if scheme.has_zero_points else None,
        permutation=np.arange(weight.columns, dtype=np.int32) if is_permuted else None,
        pre_quant_scale=np.ones(weight.columns, np.float32) if is_smoothed else None,
    )
