"""Tensor parallelism: makes a graph for each rank from the fused graph of the whole model.

Each matrix is split as its family declared, and an AllReduce follows each partial result. A rank's
matrices are only described here: each is cut from the whole one once that has been quantized.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import Floats, Parameter
from trtstack_builder.graph.splits import (
    GLOBAL_QKV,
    LATENT_HEADS,
    MLPS,
    QKV,
    VOCABULARY,
    Layout,
    Share,
    split_of,
)
from trtstack_builder.models.network import Dimensions
from trtstack_builder.operations import (
    AllReduce,
    Columns,
    Linear,
    Norm,
    Operation,
    operations_in,
)
from trtstack_builder.operations.columns import Piece
from trtstack_builder.operations.operation import layout_of
from trtstack_builder.passes.shard_cuts import ColumnCut, Cut, Indices, RowCut
from trtstack_builder.passes.shard_norm import append_norm_of_all_ranks

_ColumnOrder = Callable[[ir.Value], NDArray[np.intp]]


@dataclass(frozen=True)
class Rank:
    graph: ir.Graph  # its values and parameters have the names of the whole model's
    dims: Dimensions  # with this rank's numbers of heads
    vocabulary: range  # the tokens whose embeddings it holds, and whose logits it writes
    cuts: dict[str, Cut]  # by matrix. One that the graph has and this lacks is held whole.


def shard(graph: ir.Graph, dims: Dimensions, shares: Sequence[Share]) -> list[Rank]:
    _check_layouts(graph)
    kinds = {(split_of(v), g.parameter_of(v).dims): v for v in graph.initializers.values()}
    for value in kinds.values():
        _check_tiling(value, dims, shares)
    if len(shares) == 1:
        return [Rank(graph, dims, shares[0].vocabulary, {})]
    column_order = cache(_column_order)
    return [_RankBuilder(graph, dims, share, column_order).build() for share in shares]


def _check_layouts(graph: ir.Graph) -> None:
    for node in operations_in(graph):
        reads, parts = node.flow().reads, node.flow().partial_inputs
        assert all(map(_stays_partial, parts)), f"{node.name} needs a partial addend"
        for x in node.inputs:
            if reads is not None and x is not None and x.producer() is not None:
                found = layout_of(x)
                assert found == reads, f"{node.name} needs {x.name} split by {reads}, not {found}"


def _stays_partial(value: ir.Value) -> bool:
    """Whether its one reader adds it to a partial result of its own, so one AllReduce sums both."""
    match value.producer(), value.consumers():
        case Operation() as producer, [Operation() as reader]:
            return producer.flow().is_partial and value in reader.flow().partial_inputs
    return False


def _check_tiling(value: ir.Value, dims: Dimensions, shares: Sequence[Share]) -> None:
    """Ranks may hold the same outputs, as of a KV head that they share, but never an input."""
    split, parameter = split_of(value), g.parameter_of(value)
    outputs, inputs = parameter.rows // split.rows_each, parameter.columns
    rows = dict.fromkeys(s for share in shares for s in _spans(split.outputs, dims, share, outputs))
    columns = [span for share in shares for span in _spans(split.inputs, dims, share, inputs)]
    if split.inputs == ("expert_mlp",):  # ranks with the same columns have different experts
        columns = list(set(columns))
    for spans, size in ((rows, outputs), (columns, inputs)):
        starts, stops = sorted(span.start for span in spans), sorted(span.stop for span in spans)
        assert not spans or [*starts, size] == [0, *stops], f"the cuts do not tile {value.name}"


def _spans(layout: Layout, dims: Dimensions, share: Share, total: int) -> list[range]:
    """A rank's columns of an activation that has `total`: some of each dimension."""
    if layout == LATENT_HEADS:
        heads = share.heads
        return [range(heads.start * total // dims.num_heads, heads.stop * total // dims.num_heads)]
    global_kv_heads, global_size = dims.kv_shape(is_global=True)
    parts = {  # the rank's items, the number of all, and the columns of each
        "heads": (share.heads, dims.num_heads, dims.head_size),
        "kv_heads": (share.kv_heads, dims.num_kv_heads, dims.head_size),
        "global_heads": (share.heads, dims.num_heads, global_size),
        "global_kv_heads": (share.global_kv_heads, global_kv_heads, global_size),
        "mlp": (share.mlp, dims.intermediate_size, 1),
        "shared_mlp": (share.shared_mlp, dims.shared_expert_size, 1),
        "expert_mlp": (share.expert_mlp, dims.expert_size, 1),
        "vocabulary": (share.vocabulary, dims.vocab_size, 1),
    }
    if state := dims.recurrent:
        widths = state.key_size, state.group_heads * state.value_size, state.group_heads
        for name, width in zip(("state_keys", "state_values", "state_heads"), widths, strict=True):
            parts[name] = share.state_groups, state.num_groups, width
    spans, first = [], 0
    for own, count, width in (parts[dimension] for dimension in layout):
        spans.append(range(first + own.start * width, first + own.stop * width))
        first += count * width
    return spans


def _column_order(matrix: ir.Value) -> NDArray[np.intp]:
    """The input that each stored column reads."""
    parameter = g.parameter_of(matrix)
    permutation = parameter.prequantized().permutation if parameter.prequantized else None
    return np.arange(parameter.columns) if permutation is None else permutation.astype(np.intp)


def _down_after(node: Operation) -> Linear:
    """The product in which the MLP that this is part of ends."""
    while not (isinstance(node, Linear) and node.flow().is_partial):
        node = cast(Operation, node.output.consumers()[0])
    return node


class _RankBuilder:
    def __init__(
        self, whole: ir.Graph, dims: Dimensions, share: Share, order: _ColumnOrder
    ) -> None:
        self._whole, self._dims, self._share, self._column_order = whole, dims, share, order
        self._cuts: dict[str, Cut] = {}
        self._has_whole_experts = len(share.expert_mlp) == dims.expert_size
        # An MLP's columns can be dealt in any order, unless a norm needs them in their places.
        self._presorts = not any(layout_of(norm.x) in MLPS for norm in Norm.all_in(whole))
        self._copies = {x: ir.val(str(x.name), x.dtype, x.shape) for x in whole.inputs}
        self._graph = ir.Graph(
            list(self._copies.values()), [], nodes=[], opset_imports=dict(g.OPSETS), name="model"
        )

    def build(self) -> Rank:
        for node in operations_in(self._whole):
            if isinstance(node, Norm) and layout_of(node.x) and not self._has_whole_heads(node):
                self._emit_norm_of_all_ranks(node)
            else:
                self._emit(node)
        self._graph.outputs.extend(self._copies[x] for x in self._whole.outputs)
        share = self._share
        dims = dataclasses.replace(
            self._dims, num_heads=len(share.heads), num_kv_heads=len(share.kv_heads)
        )
        return Rank(self._graph, dims, share.vocabulary, self._cuts)

    def _emit(self, node: Operation) -> None:
        flow, fields = node.flow(), node.fields() | node.on_rank(self._share)
        if isinstance(node, Columns):
            fields["spans"] = [n for piece in node.pieces for n in self._own_span(piece, node)]
        outputs = [
            g.activation(
                str(old.name), g.rows_of(old), self._own_width(flow.writes, g.width_of(old))
            )
            for old in node.outputs
        ]
        fields = {name: self._copy(field, node) for name, field in fields.items()}
        self._graph.append(type(node)(node.name, outputs, **fields))
        self._copies.update(zip(node.outputs, outputs, strict=True))
        if flow.is_partial and not _stays_partial(node.output):
            # From here on, the sum over ranks stands for its output.
            [part] = outputs
            total = g.activation(f"{part.name}.summed", g.rows_of(part), g.width_of(part))
            self._graph.append(AllReduce(f"{node.name}.all_reduce", [total], x=part))
            self._copies[node.output] = total

    def _own_spans(self, layout: Layout, total: int) -> list[range]:
        return _spans(layout, self._dims, self._share, total) or [range(total)]

    def _own_width(self, layout: Layout, total: int) -> int:
        return sum(map(len, self._own_spans(layout, total)))

    def _own_span(self, piece: Piece, node: Columns) -> tuple[int, int, int]:
        def own_before(column: int, x: ir.Value) -> int:
            spans = self._own_spans(layout_of(x), g.width_of(x))
            return sum(len(range(span.start, min(span.stop, column))) for span in spans)

        first, end = (own_before(piece.first + at, piece.input) for at in (0, piece.width))
        return first, end - first, own_before(piece.place, node.output)

    def _has_whole_heads(self, norm: Norm) -> bool:
        return bool(norm.head_size) and set(layout_of(norm.x)) <= {*QKV, *GLOBAL_QKV, *LATENT_HEADS}

    def _emit_norm_of_all_ranks(self, norm: Norm) -> None:
        dims, layout = self._dims, layout_of(norm.x)
        fields = {name: self._copy(field, norm) for name, field in norm.fields().items()}
        # Of the ranks that share a KV head, the first gives it.
        is_first = self._share.heads.start % (dims.num_heads // dims.num_kv_heads) == 0
        spans = self._own_spans(layout, g.width_of(norm.x))
        self._copies[norm.output] = append_norm_of_all_ranks(
            self._graph, norm, fields, layout, spans, gives_kv_heads=is_first
        )

    def _copy(self, field: Any, reader: Operation) -> Any:
        if isinstance(field, tuple):
            return tuple(self._copy(each, reader) for each in field)
        if not isinstance(field, ir.Value):
            return field
        if field not in self._copies:
            self._copies[field] = g.add_parameter(self._graph, self._part_of(field, reader))
            self._copies[field].meta.update(field.meta)
        return self._copies[field]

    def _part_of(self, value: ir.Value, reader: Operation) -> Parameter:
        name, whole, split = str(value.name), g.parameter_of(value), split_of(value)
        if "expert_mlp" in split.inputs + split.outputs and self._has_whole_experts:
            return whole
        if split.inputs:
            [columns] = self._own_spans(split.inputs, whole.columns)
            self._cuts[name] = ColumnCut(
                columns, is_presorted=self._presorts and split.inputs in MLPS
            )
            return _described(whole, (whole.rows, len(columns)))
        if not split.outputs:
            return whole
        count = self._own_width(split.outputs, whole.rows // split.rows_each) * split.rows_each
        rows = partial(self._rows_of, value, reader)
        if not g.is_matrix(value):
            return Parameter(name, (count,), partial(_read_some, whole, rows))
        self._cuts[name] = RowCut(rows)
        return _described(whole, (count, whole.columns))

    def _rows_of(self, value: ir.Value, reader: Operation) -> Indices:
        split, tokens = split_of(value), self._share.vocabulary
        if split.outputs == VOCABULARY:  # the last rank also takes the rows that pad a table
            return slice(tokens.start, tokens.stop if tokens.stop < self._dims.vocab_size else None)
        total = g.parameter_of(value).rows // split.rows_each
        outputs: NDArray[np.intp] = np.concatenate(self._own_spans(split.outputs, total))
        if self._presorts and split.outputs[:1] in MLPS:
            # In the order of down's stored columns, which undoes act-order.
            order = self._column_order(_down_after(reader).weight)
            outputs += order[outputs % len(order)] - outputs % len(order)
        return (outputs[:, None] * split.rows_each + np.arange(split.rows_each)).ravel()


def _read_some(whole: Parameter, rows: Callable[[], Indices], start: int, stop: int) -> Floats:
    return whole.read_rows(0, whole.rows)[rows()][start:stop]


def _described(whole: Parameter, dims: tuple[int, int]) -> Parameter:
    part = Parameter(str(whole.name), dims, _never_read)
    part.sources = whole.sources
    return part


def _never_read(start: int, stop: int) -> Floats:
    raise AssertionError("a rank's matrix is cut from the quantized whole, not read")
