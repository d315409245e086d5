"""Tensor parallelism: makes a graph for each rank from the fused graph of the whole model.

The product before an attention, or the first of an MLP, is split by its outputs. The product
after it is split by its inputs, and an AllReduce sums the ranks' results. A rank's matrices are
only described here: each is cut from the whole one once that has been quantized.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g
from trtstack_builder.models.network import Dimensions
from trtstack_builder.parameter import Floats, Parameter
from trtstack_builder.passes.linear import LINEAR
from trtstack_builder.passes.shard_cuts import ColumnCut, Cut, Indices, RowCut
from trtstack_builder.passes.shard_sizes import Share

_ATTENTION, _SELECT_ROWS = "trtstack.Attention", "trtstack.SelectRows"

_ColumnOrder = Callable[[ir.Value], NDArray[np.intp]]


@dataclass(frozen=True)
class Rank:
    graph: ir.Graph  # its values and parameters have the names of the whole model's
    dims: Dimensions  # with this rank's numbers of heads
    vocabulary: range  # the tokens whose embeddings it holds, and whose logits it writes
    cuts: dict[str, Cut]  # by matrix. One that the graph has and this lacks is held whole.


def shard(graph: ir.Graph, dims: Dimensions, shares: Sequence[Share]) -> list[Rank]:
    if len(shares) == 1:
        return [Rank(graph, dims, shares[0].vocabulary, {})]
    column_order = cache(_column_order)
    return [
        _RankBuilder(graph, dims, share, index == 0, column_order).build()
        for index, share in enumerate(shares)
    ]


def _column_order(matrix: ir.Value) -> NDArray[np.intp]:
    """The input that each stored column reads."""
    parameter = g.parameter_of(matrix)
    permutation = parameter.prequantized().permutation if parameter.prequantized else None
    return np.arange(parameter.columns) if permutation is None else permutation.astype(np.intp)


class _RankBuilder:
    def __init__(
        self, whole: ir.Graph, dims: Dimensions, share: Share, is_first: bool, order: _ColumnOrder
    ) -> None:
        self._whole, self._dims, self._share = whole, dims, share
        self._is_first = is_first  # what a sum over ranks must count once is the first rank's
        self._column_order = order
        self._cuts: dict[str, Cut] = {}
        self._copies = {x: ir.val(str(x.name), x.dtype, x.shape) for x in whole.inputs}
        self._graph = ir.Graph(
            list(self._copies.values()), [], nodes=[], opset_imports=dict(g.OPSETS), name="model"
        )

    def build(self) -> Rank:
        for node in self._whole:
            match g.op_of(node):
                case "trtstack.Embedding":
                    self._embedding(node)
                case "trtstack.Linear":
                    self._linear(node)
                case "trtstack.Attention":
                    self._attention(node)
                case "trtstack.Experts":
                    self._experts(node)
                case "trtstack.SelectRows":
                    self._emit(node, node.inputs, g.width_of(self._copies[g.operand(node, 0)]))
                case _:
                    self._emit(node, node.inputs)
        self._graph.outputs.append(self._copies[self._whole.outputs[0]])
        share = self._share
        dims = dataclasses.replace(
            self._dims, num_heads=len(share.heads), num_kv_heads=len(share.kv_heads)
        )
        return Rank(self._graph, dims, share.vocabulary, self._cuts)

    def _embedding(self, node: ir.Node) -> None:
        self._cut_vocabulary(g.operand(node, 0))
        inputs = node.inputs if self._is_first else [*node.inputs[:2], None, None]
        self._emit(node, inputs, first_token=self._share.vocabulary.start)
        self._all_reduce(node)

    def _linear(self, node: ir.Node) -> None:
        x, output = g.operand(node, 0), node.outputs[0]
        readers = [g.op_of(reader) for reader in output.consumers()]
        if output.is_graph_output():
            self._cut_vocabulary(*node.inputs[1:])
            self._emit(node, node.inputs, len(self._share.vocabulary))
        elif readers == [_ATTENTION]:
            rows = self._qkv_rows()
            self._cut_rows(node.inputs[1:], len(rows), lambda: rows)
            self._emit(node, node.inputs, len(rows))
        elif readers == [LINEAR]:
            self._mlp_up(node)
        elif (source := _source_of(x)) == _ATTENTION:
            heads, size = self._share.heads, self._dims.head_size
            self._row_parallel(node, ColumnCut(range(heads.start * size, heads.stop * size)))
        elif source == LINEAR:
            self._row_parallel(node, ColumnCut(self._share.mlp, is_presorted=True))
        else:  # a router, which every rank runs
            self._emit(node, node.inputs)

    def _qkv_rows(self) -> NDArray[np.intp]:
        dims, share = self._dims, self._share
        keys = dims.num_heads + np.array(share.kv_heads)
        heads = np.concatenate([share.heads, keys, keys + dims.num_kv_heads])
        return _expanded(heads, dims.head_size)

    def _mlp_up(self, node: ir.Node) -> None:
        """Makes the inputs of this rank's stored columns, which undoes the act-order of `down`."""
        down, mlp = g.operand(node.outputs[0].consumers()[0], 1), self._share.mlp
        rows_each = 2 if g.attributes_of(node)["gated"] else 1

        def rows() -> Indices:
            return _expanded(self._column_order(down)[mlp.start : mlp.stop], rows_each)

        self._cut_rows(node.inputs[1:], len(mlp) * rows_each, rows)
        self._emit(node, node.inputs, len(mlp))

    def _row_parallel(self, node: ir.Node, cut: ColumnCut) -> None:
        x, weight, bias = node.inputs
        assert weight is not None
        self._cuts[str(weight.name)] = cut
        self._add_part(weight, (g.parameter_of(weight).rows, len(cut.columns)), _never_read)
        self._emit(node, [x, weight, bias if self._is_first else None])
        self._all_reduce(node)

    def _attention(self, node: ir.Node) -> None:
        heads, kv_heads = len(self._share.heads), len(self._share.kv_heads)
        width = heads * self._dims.head_size
        self._emit(node, node.inputs, width, num_heads=heads, num_kv_heads=kv_heads)

    def _experts(self, node: ir.Node) -> None:
        own, matrices = self._share.experts, node.inputs[2:]
        inputs = [*node.inputs[:2], *matrices[2 * own.start : 2 * own.stop]]
        self._emit(node, inputs, first_expert=own.start)
        self._all_reduce(node)

    def _cut_vocabulary(self, *parameters: ir.Value | None) -> None:
        """The last rank also takes the rows that pad a table."""
        tokens = self._share.vocabulary
        rows = slice(tokens.start, tokens.stop if tokens.stop < self._dims.vocab_size else None)
        self._cut_rows(parameters, len(tokens), lambda: rows)

    def _cut_rows(
        self, parameters: Sequence[ir.Value | None], count: int, rows: Callable[[], Indices]
    ) -> None:
        for value in parameters:
            if value is None or value in self._copies:  # a tied table is cut once
                continue
            whole = g.parameter_of(value)
            if len(whole.dims) == 1:
                self._add_part(value, (count,), partial(_read_some, whole, rows))
            else:
                self._cuts[str(value.name)] = RowCut(rows)
                self._add_part(value, (count, whole.columns), _never_read)

    def _add_part(
        self, value: ir.Value, dims: Sequence[int], read_rows: Callable[[int, int], Floats]
    ) -> None:
        self._add_parameter(value, Parameter(str(value.name), dims, read_rows))

    def _add_parameter(self, value: ir.Value, parameter: Parameter) -> None:
        self._copies[value] = g.add_parameter(self._graph, parameter)
        self._copies[value].meta.update(value.meta)

    def _emit(
        self,
        node: ir.Node,
        inputs: Sequence[ir.Value | None],
        width: int | None = None,
        **changed: Any,
    ) -> None:
        """Appends a copy of `node`. `inputs` are the whole model's; `width` is its output's."""
        for value in inputs:
            if value is not None and value not in self._copies:
                self._add_parameter(value, g.parameter_of(value))
        for old in node.outputs:
            name, rows = str(old.name), g.rows_of(old)
            self._copies[old] = g.activation(name, rows, width or g.width_of(old))
        copy = g.make_node(
            g.op_of(node),
            str(node.name),
            [None if value is None else self._copies[value] for value in inputs],
            [self._copies[value] for value in node.outputs],
            **(g.attributes_of(node) | changed),
        )
        self._graph.append(copy)

    def _all_reduce(self, node: ir.Node) -> None:
        """From here on, the sum over ranks stands for the output of `node`."""
        part = self._copies[node.outputs[0]]
        total = g.activation(f"{part.name}.summed", g.rows_of(part), g.width_of(part))
        name = f"{node.name}.all_reduce"
        self._graph.append(g.make_node("trtstack.AllReduce", name, [part], [total]))
        self._copies[node.outputs[0]] = total


def _source_of(x: ir.Value) -> str:
    """The operation that computed `x`, before any selection of rows."""
    node = x.producer()
    assert node is not None
    return _source_of(g.operand(node, 0)) if g.op_of(node) == _SELECT_ROWS else g.op_of(node)


def _expanded(items: NDArray[np.intp], rows_each: int) -> NDArray[np.intp]:
    return (items[:, None] * rows_each + np.arange(rows_each)).ravel()


def _read_some(whole: Parameter, rows: Callable[[], Indices], start: int, stop: int) -> Floats:
    return whole.read_rows(0, whole.rows)[rows()][start:stop]


def _never_read(start: int, stop: int) -> Floats:
    raise AssertionError("a rank's matrix is cut from the quantized whole, not read")
