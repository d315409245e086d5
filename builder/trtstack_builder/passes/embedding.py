"""An Embedding takes in its scale, and the addition of the positions' look-up."""

import onnx_ir as ir

from trtstack_builder.operations import Elementwise, Embedding


def fuse_embeddings(graph: ir.Graph) -> None:
    for node in Elementwise.all_in(graph):
        tokens, places = map(Embedding.private_producer, (node.x, node.addend))
        if tokens is None or tokens.positions is not None:
            continue
        if node.scale is not None and tokens.scale is None:
            tokens.absorb(node, scale=node.scale)
        elif places and places.scale == 0:
            tokens.absorb(node, position_table=places.position_table, positions=places.positions)
