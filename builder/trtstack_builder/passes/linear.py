"""Matrix products become Linear(x, weight, bias?), with their activation and gate inside."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.parameter import Parameter, from_array, interleaved, row_range

LINEAR = "trtstack.Linear"


def unstack(graph: ir.Graph) -> None:
    """A product that is split becomes one for each part, so that they fuse like any others."""
    for split in g.nodes_of(graph, "Split"):
        if (gemm := g.private_producer(split.inputs[0], "Gemm")) is None:
            continue
        x, stacked, first = gemm.inputs[0], g.parameter_of(g.operand(gemm, 1)), 0
        for output in list(split.outputs):
            part = row_range(f"{output.name}.weight", stacked, first, g.width_of(output))
            inputs = [x, g.add_parameter(graph, part)]
            g.replace(graph, gemm, [output], "Gemm", gemm.name, inputs, transB=1)
            first += part.rows


def fuse_biases(graph: ir.Graph) -> None:
    for gemm in g.nodes_of(graph, "Gemm"):
        last, bias = gemm, None
        match gemm.outputs[0].consumers():
            case [add] if g.op_of(add) == "Add" and g.is_parameter(add.inputs[1]):
                last, bias = add, add.inputs[1]
        inputs = [*gemm.inputs, bias]
        g.replace(
            graph, last, last.outputs, LINEAR, gemm.name, inputs, activation="identity", gated=0
        )


def fuse_activations(graph: ir.Graph) -> None:
    for node in g.nodes_of(graph, "Swish", "Gelu", "Relu"):
        if (linear := plain_linear(node.inputs[0])) is not None:
            name = activation_name(node.op_type, g.attributes_of(node).get("approximate"))
            attributes = {"activation": name, "gated": 0}
            g.replace(graph, node, node.outputs, LINEAR, linear.name, linear.inputs, **attributes)


def fuse_gates(graph: ir.Graph) -> None:
    """activation(gate(x)) * up(x) becomes one product whose rows alternate gate and up."""
    for multiply in g.nodes_of(graph, "Mul"):
        gate, up = g.private_producer(multiply.inputs[0], LINEAR), plain_linear(multiply.inputs[1])
        if gate is None or up is None or gate.inputs[0] is not up.inputs[0]:
            continue
        if not (attributes := g.attributes_of(gate))["gated"]:
            name = sibling_name(gate, "gate_up_proj")
            inputs = merged_inputs(graph, name, [gate, up], interleaved)
            attributes["gated"] = 1
            g.replace(graph, multiply, multiply.outputs, LINEAR, name, inputs, **attributes)


def fuse_soft_caps(graph: ir.Graph) -> None:
    for node in g.nodes_of(graph, "trtstack.SoftCap"):
        linear = plain_linear(node.inputs[0])
        if linear is not None and node.outputs[0].is_graph_output():
            attributes = g.attributes_of(linear) | {"soft_cap": g.attributes_of(node)["cap"]}
            g.replace(graph, node, node.outputs, LINEAR, linear.name, linear.inputs, **attributes)


def plain_linear(value: ir.Value | None) -> ir.Node | None:
    """The Linear with no activation that makes a value for a single reader."""
    linear = g.private_producer(value, LINEAR)
    if linear is None or g.attributes_of(linear) != {"activation": "identity", "gated": 0}:
        return None
    return linear


def sibling_name(node: ir.Node, name: str) -> str:
    return f"{str(node.name).rpartition('.')[0]}.{name}"


def merged_inputs(
    graph: ir.Graph,
    name: str,
    linears: Sequence[ir.Node],
    merge: Callable[[str, Sequence[Parameter]], Parameter],
) -> list[ir.Value | None]:
    """The inputs of one Linear that does the work of several that read the same activation."""
    weights = [g.parameter_of(g.operand(linear, 1)) for linear in linears]
    weight, bias = g.add_parameter(graph, merge(f"{name}.weight", weights)), None
    if any(linear.inputs[2] is not None for linear in linears):
        bias = g.add_parameter(graph, merge(f"{name}.bias", [_bias_of(n) for n in linears]))
    return [linears[0].inputs[0], weight, bias]


def _bias_of(linear: ir.Node) -> Parameter:
    if (bias := linear.inputs[2]) is not None:
        return g.parameter_of(bias)
    return from_array("zeros", np.zeros(g.width_of(linear.outputs[0]), np.float32))


def activation_name(op: str, approximate: str | None) -> str:
    """The plan's name for one of ONNX's activations."""
    if op == "Gelu":
        return "gelu_tanh" if approximate == "tanh" else "gelu"
    return {"Swish": "silu", "Relu": "relu"}[op]
