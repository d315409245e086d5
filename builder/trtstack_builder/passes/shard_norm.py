"""A norm over columns that are split among the ranks, with the bits that it has on one rank."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import from_array
from trtstack_builder.graph.splits import Layout
from trtstack_builder.operations import AllReduce, Columns, Elementwise, Norm
from trtstack_builder.operations.columns import Piece
from trtstack_builder.operations.operation import Fields


def append_norm_of_all_ranks(
    graph: ir.Graph,
    whole: Norm,
    fields: Fields,
    layout: Layout,
    spans: Sequence[range],
    *,
    gives_kv_heads: bool,
) -> ir.Value:
    """Each rank pads its `spans` of columns with zeros, so their sum is exactly the whole row."""
    x, widths = fields["x"], list(map(len, spans))

    def new(suffix: str, like: ir.Value) -> ir.Value:
        return g.activation(f"{whole.name}.{suffix}", g.rows_of(like), g.width_of(like))

    if "kv_heads" in layout and not gives_kv_heads:
        mask = np.repeat([each != "kv_heads" for each in layout], widths).astype(np.float32)
        gains = g.add_parameter(graph, from_array(f"{whole.name}.mask", mask))
        graph.append(masking := Elementwise(gains.name, [new("given", x)], x=x, gains=gains))
        x = masking.output
    padded, gathered, normed = (new(name, whole.x) for name in ("padded", "gathered", "normed"))
    own, starts = new("own", x), [span.start for span in spans]
    moves = list(zip(accumulate(widths[:-1], initial=0), widths, starts, strict=True))
    graph.append(Columns.of(padded, [Piece(x, *move) for move in moves], ()))
    graph.append(AllReduce(f"{whole.name}.all_reduce", [gathered], x=padded))
    graph.append(Norm(whole.name, [normed], **fields | {"x": gathered}))
    graph.append(Columns.of(own, [Piece(normed, *move[::-1]) for move in moves], layout))
    return own
