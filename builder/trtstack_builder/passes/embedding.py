"""Token and position look-ups become an Embedding."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.operations import Embedding


def fuse_embeddings(graph: ir.Graph) -> None:
    for tokens in g.nodes_of(graph, "Gather"):
        if _is_indexed_by(tokens, g.INPUT_IDS):
            table, input_ids = tokens.inputs
            Embedding.replace(tokens, tokens.name, table=table, input_ids=input_ids)
    for add in g.nodes_of(graph, "Add"):
        lookup = Embedding.private_producer(add.inputs[0])
        gather = g.private_producer(add.inputs[1], "Gather")
        if lookup and not lookup.positions and gather and _is_indexed_by(gather, g.POSITIONS):
            lookup.absorb(add, position_table=gather.inputs[0], positions=gather.inputs[1])
    for scale in g.nodes_of(graph, "trtstack.Scale"):
        lookup = Embedding.private_producer(scale.inputs[0])
        if lookup and lookup.positions is None and lookup.scale is None:
            lookup.absorb(scale, scale=g.attributes_of(scale)["factor"])


def _is_indexed_by(gather: ir.Node, graph_input: str) -> bool:
    return g.operand(gather, 1).name == graph_input
