import functools

import numpy as np

from trtstack_builder import graph as g
from trtstack_builder import operations as ops
from trtstack_builder.targets.tensorrt.lowering import Lowering


def lower(node: ops.Columns, lowering: Lowering) -> list[str]:
    out, parts = lowering.out, []
    for x, first, width, _ in node.pieces:
        bounds = map(out.indices, (first, first + width, 1, 1))
        parts.append(out.op("Slice", lowering.names[x], *bounds))
    y = functools.reduce(lambda a, b: out.op("Concat", a, b, axis=1), parts)
    if not node.has_gaps:
        return [y]
    covered = np.zeros(g.width_of(node.output), np.int32)
    for piece in node.pieces:
        covered[piece.place : piece.place + piece.width] = 1
    nearest = out.constant(np.maximum(covered.cumsum() - 1, 0), "int32")
    y = out.op("Gather", y, nearest, axis=1)
    return [out.op("Mul", y, out.constant([covered], out.dtype))]
