"""Drops the tokens that want no logits as early as possible: after the last attention."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.operations import Operation, SelectRows


def hoist_row_selection(graph: ir.Graph) -> None:
    for gather in SelectRows.all_in(graph):  # the model's, unless it pools, and a draft head's
        _hoist(graph, gather)


def _hoist(graph: ir.Graph, gather: SelectRows) -> None:
    tail = _row_wise_tail(graph, gather)
    selected: dict[ir.Value, ir.Value] = {}
    for node in tail:
        for index, value in enumerate(node.inputs):
            if value is None or value.producer() is None or value.producer() in tail:
                continue
            if value not in selected:
                name = f"{value.name}.selected"
                selected[value] = g.activation(name, g.OUTPUTS, g.width_of(value))
                select = SelectRows(name, [selected[value]], x=value, rows=gather.rows)
                graph.insert_before(tail[0], select)
            node.replace_input_with(index, selected[value])
        for output in node.outputs:
            output.shape = ir.Shape([g.OUTPUTS, g.width_of(output)])
    g.bypass(gather.output, gather.x)


def _row_wise_tail(graph: ir.Graph, gather: ir.Node) -> list[ir.Node]:
    """The gather, after the run of operations that treat each row alone and feed nothing else."""
    tail = [gather]
    nodes = list(graph)
    for node in reversed(nodes[: nodes.index(gather)]):
        readers = [reader for output in node.outputs for reader in output.consumers()]
        is_row_wise = isinstance(node, Operation) and node.is_row_wise
        if not is_row_wise or any(reader not in tail for reader in readers):
            break
        tail.insert(0, node)
    return tail
