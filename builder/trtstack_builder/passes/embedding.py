"""Token and position look-ups become Embedding(table, input_ids, position_table?, positions?)."""

import onnx_ir as ir

from trtstack_builder import graph as g


def fuse_embeddings(graph: ir.Graph) -> None:
    for add in g.nodes_of(graph, "Add"):
        tokens, positions = (g.private_producer(value, "Gather") for value in add.inputs)
        if tokens is None or positions is None:
            continue
        if _is_indexed_by(tokens, g.INPUT_IDS) and _is_indexed_by(positions, g.POSITIONS):
            inputs = [*tokens.inputs, *positions.inputs]
            g.replace(graph, add, add.outputs, "trtstack.Embedding", tokens.name, inputs)
    for gather in g.nodes_of(graph, "Gather"):
        if _is_indexed_by(gather, g.INPUT_IDS):
            inputs = [*gather.inputs, None, None]
            g.replace(graph, gather, gather.outputs, "trtstack.Embedding", gather.name, inputs)
    for scale in g.nodes_of(graph, "trtstack.Scale"):
        lookup = g.private_producer(scale.inputs[0], "trtstack.Embedding")
        if lookup is not None and lookup.inputs[2] is None and not lookup.attributes:
            op, factor = g.op_of(lookup), g.attributes_of(scale)["factor"]
            g.replace(graph, scale, scale.outputs, op, lookup.name, lookup.inputs, scale=factor)


def _is_indexed_by(gather: ir.Node, graph_input: str) -> bool:
    return g.operand(gather, 1).name == graph_input
