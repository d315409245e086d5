from trtstack_builder import graph as g
from trtstack_builder import operations as ops
from trtstack_builder.targets.tensorrt.lowering import Lowering


def lower(node: ops.Norm, lowering: Lowering) -> list[str]:
    """In float32, and in the plain operations that TensorRT fuses into one kernel."""
    out = lowering.out
    total = lowering.names[node.x]
    if node.residual is not None:
        total = out.op("Add", total, lowering.names[node.residual])
    x = out.cast(total, "float32")
    if node.head_size:
        x = out.op("Reshape", x, out.indices(-1, node.head_size))
    if node.kind == "layer":
        x = out.op("Sub", x, _row_means(lowering, x))
    epsilon = out.constant([[node.epsilon]], "float32")
    deviation = out.op("Sqrt", out.op("Add", _row_means(lowering, out.op("Mul", x, x)), epsilon))
    y = out.op("Mul", out.op("Div", x, deviation), lowering.row(node.scale, "float32"))
    if node.bias is not None:
        y = out.op("Add", y, lowering.row(node.bias, "float32"))
    if node.head_size:
        y = out.op("Reshape", y, out.indices(-1, g.width_of(node.x)))
    return [out.cast(y, out.dtype), total]


def _row_means(lowering: Lowering, x: str) -> str:
    return lowering.out.op("ReduceMean", x, lowering.out.indices(1), keepdims=1)
