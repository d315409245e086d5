from trtstack_builder import graph as g
from trtstack_builder import operations as ops
from trtstack_builder.targets.tensorrt.lowering import Lowering


def lower(node: ops.SelectRows, lowering: Lowering) -> list[str]:
    return [lowering.out.op("Gather", lowering.names[node.x], g.OUTPUT_ROWS, axis=0)]
