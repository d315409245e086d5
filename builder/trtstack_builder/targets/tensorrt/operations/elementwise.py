import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from trtstack_builder import graph as g
from trtstack_builder import operations as ops
from trtstack_builder.graph.splits import VOCABULARY
from trtstack_builder.targets.tensorrt.lowering import Lowering
from trtstack_builder.targets.tensorrt.operations.attention import position_term, rope_table


def lower(node: ops.Elementwise, lowering: Lowering) -> list[str]:
    """In float32, and rounded once."""
    out = lowering.out
    y = out.cast(lowering.names[node.x], "float32")
    if node.frequencies is not None:
        y = _rotated(lowering, node, y, node.frequencies)
    if node.position_beta is not None:
        y = out.op("Mul", y, position_term(lowering, node, 1.0))
    if node.scale is not None:
        y = out.op("Mul", y, out.constant([[node.scale]], "float32"))
    operands = node.gains, node.factor, node.addend, node.bias
    for op, other in zip(("Mul", "Mul", "Add", "Add"), operands, strict=True):
        if g.is_parameter(other):
            y = out.op(op, y, lowering.row(other, "float32"))
        elif other is not None:
            y = out.op(op, y, out.cast(lowering.names[other], "float32"))
    y = lowering.activate(node.activation or "identity", y, "float32")
    y = y if node.soft_cap is None else lowering.capped(y, node.soft_cap)
    dtype = "float32" if node.flow().writes == VOCABULARY else out.dtype
    return [out.cast(y, dtype, node.output.name if node.output.is_graph_output() else None)]


def _rotated(lowering: Lowering, node: ops.Elementwise, x: str, frequencies: ir.Value) -> str:
    out, table = lowering.out, rope_table(lowering, node, frequencies)
    pairs, partners, signs = node.rotation()

    def picked(source: str, columns: ArrayLike, weights: ArrayLike) -> str:
        gathered = out.op("Gather", source, out.constant(columns, "int32"), axis=1)
        return out.op("Mul", gathered, out.constant(np.atleast_2d(weights), "float32"))

    unturned = out.constant([signs == 0], "float32")
    cosines = out.op("Add", picked(table, pairs, signs != 0), unturned)
    sines = picked(table, pairs + g.width_of(frequencies), signs != 0)
    turned = out.op("Mul", picked(x, partners, signs), sines)
    return out.op("Add", out.op("Mul", x, cosines), turned)
