from trtstack_builder import graph as g
from trtstack_builder import operations as ops
from trtstack_builder.targets.tensorrt.lowering import Lowering


def lower(node: ops.AllReduce, lowering: Lowering) -> list[str]:
    return [
        lowering.out.plugin(
            "AllReduce",
            lowering.names[node.x],
            bfloat16=int(lowering.out.dtype == "bfloat16"),
            width=g.width_of(node.output),
        )
    ]
