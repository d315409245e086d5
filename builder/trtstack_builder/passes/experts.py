"""A mixture becomes one Experts."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import interleaved
from trtstack_builder.operations import Experts
from trtstack_builder.passes.linear import activation_name


def fuse_experts(graph: ir.Graph) -> None:
    """Each expert's gate and up become one matrix, as in a gated Linear."""
    for node in g.nodes_of(graph, "trtstack.Mixture"):
        matrices = []
        for expert, first in enumerate(range(2, len(node.inputs), 3)):
            parts = [g.parameter_of(g.operand(node, index)) for index in (first, first + 1)]
            gate_up = interleaved(f"{node.name}.{expert}.gate_up_proj.weight", parts)
            matrices += [g.add_parameter(graph, gate_up), node.inputs[first + 2]]
        fields = g.attributes_of(node)
        approximate = fields.pop("approximate", None)
        fields["activation"] = activation_name(fields["activation"], approximate)
        fields["x"], fields["router_logits"] = node.inputs[:2]
        Experts.replace(node, node.name, matrices=matrices, **fields)
