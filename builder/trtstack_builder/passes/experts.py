"""A mixture becomes Experts(x, router_logits, gate_up, down, gate_up, down, ...)."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.parameter import interleaved
from trtstack_builder.passes.linear import activation_name

EXPERTS = "trtstack.Experts"


def fuse_experts(graph: ir.Graph) -> None:
    """Each expert's gate and up become one matrix, as in a gated Linear."""
    for node in g.nodes_of(graph, "trtstack.Mixture"):
        inputs = list(node.inputs[:2])
        for expert, first in enumerate(range(2, len(node.inputs), 3)):
            parts = [g.parameter_of(g.operand(node, index)) for index in (first, first + 1)]
            gate_up = interleaved(f"{node.name}.{expert}.gate_up_proj.weight", parts)
            inputs += [g.add_parameter(graph, gate_up), node.inputs[first + 2]]
        attributes = g.attributes_of(node)
        approximate = attributes.pop("approximate", None)
        attributes["activation"] = activation_name(attributes["activation"], approximate)
        g.replace(graph, node, node.outputs, EXPERTS, node.name, inputs, **attributes)


def experts_of(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """Each expert's gate_up and down."""
    return [(g.operand(node, i), g.operand(node, i + 1)) for i in range(2, len(node.inputs), 2)]


def is_router(node: ir.Node) -> bool:
    return any(
        g.op_of(reader) == EXPERTS and index == 1 for reader, index in node.outputs[0].uses()
    )
