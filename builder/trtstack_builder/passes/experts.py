"""A mixture becomes one Experts, which takes in its scale and the addition of a shared expert."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.errors import BuildError
from trtstack_builder.graph.parameter import interleaved
from trtstack_builder.graph.splits import Split, by_inputs, by_outputs, declare_split
from trtstack_builder.operations import Elementwise, Experts, Linear
from trtstack_builder.operations.pick_experts import PickExperts
from trtstack_builder.passes.linear import activation_name, fuse_bias

_GATE_UP = Split(outputs=("expert_mlp",), rows_each=2)


def fuse_experts(graph: ir.Graph) -> None:
    for node in Elementwise.all_in(graph):
        experts, shared = Experts.private_producer(node.x), Linear.private_producer(node.addend)
        if experts is None or experts.addend is not None:
            continue
        if node.scale is not None:
            experts.absorb(node, scale=(experts.scale or 1) * node.scale)
        elif shared and shared.flow().is_partial:
            experts.absorb(node, addend=shared.output)


def lower_mixture(graph: ir.Graph, node: ir.Node) -> None:
    """Each expert's gate and up become one matrix, as in a gated Linear."""
    fields, matrices = g.attributes_of(node), []
    each = 2 if fields.get("is_ungated") else 3
    for expert in range(count := 1 if "copies" in fields else fields["num_experts"]):
        *firsts, down = (g.operand(node, 2 + each * expert + index) for index in range(each))
        if len(firsts) == 1:
            matrices.append(declare_split(firsts[0], by_outputs("expert_mlp")))
        else:
            parts = [g.parameter_of(first) for first in firsts]
            gate_up = interleaved(f"{node.name}.{expert}.gate_up_proj.weight", parts)
            matrices.append(declare_split(g.add_parameter(graph, gate_up), _GATE_UP))
        matrices.append(declare_split(down, by_inputs("expert_mlp")))
    fields["activation"] = activation_name(fields["activation"], fields.pop("approximate", None))
    if bias := Elementwise.private_producer(node.inputs[1]):
        fuse_bias(bias)  # a router's output is wider and finer than other activations
    fields["x"], fields["router_logits"] = node.inputs[:2]
    if not isinstance(fields["router_logits"].producer(), Linear | PickExperts):
        raise BuildError(f"the scores of {node.name} must come straight from a matrix")
    fields |= zip(fields.pop("vectors").split(), node.inputs[2 + each * count :], strict=True)
    Experts.replace(node, node.name, matrices=matrices, **fields)
