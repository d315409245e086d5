"""Matrix products become a Linear, with their bias, activation and gate inside."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import Parameter, from_array, interleaved, row_range
from trtstack_builder.graph.splits import Split, by_outputs, declare_split, split_of
from trtstack_builder.operations import Linear
from trtstack_builder.operations.operation import Fields


def unstack(graph: ir.Graph) -> None:
    """A product that is split becomes one for each part, so that they fuse like any others."""
    for split in g.nodes_of(graph, "Split"):
        if (gemm := g.private_producer(split.inputs[0], "Gemm")) is None:
            continue
        x, stacked, first = gemm.inputs[0], g.operand(gemm, 1), 0
        layout, whole = split_of(stacked).outputs, g.parameter_of(stacked)
        for index, output in enumerate(list(split.outputs)):
            part = row_range(f"{output.name}.weight", whole, first, g.width_of(output))
            weight = g.add_parameter(graph, part)
            declare_split(weight, by_outputs(*layout[index : index + 1]))
            node = g.make_node("Gemm", str(gemm.name), [x, weight], g.twins([output]), transB=1)
            g.replace(gemm, [output], node)
            first += part.rows


def fuse_biases(graph: ir.Graph) -> None:
    for gemm in g.nodes_of(graph, "Gemm"):
        last, bias, (x, weight) = gemm, None, gemm.inputs
        match gemm.outputs[0].consumers():
            case [add] if g.op_of(add) == "Add" and g.is_parameter(add.inputs[1]):
                last, bias = add, add.inputs[1]
        Linear.replace(last, gemm.name, x=x, weight=weight, bias=bias, activation="identity")


def fuse_activations(graph: ir.Graph) -> None:
    for node in g.nodes_of(graph, "Swish", "Gelu", "Relu"):
        if linear := plain_linear(node.inputs[0]):
            name = activation_name(node.op_type, g.attributes_of(node).get("approximate"))
            linear.absorb(node, activation=name)


def fuse_gates(graph: ir.Graph) -> None:
    """activation(gate(x)) * up(x) becomes one product whose rows alternate gate and up."""
    for multiply in g.nodes_of(graph, "Mul"):
        gate, up = Linear.private_producer(multiply.inputs[0]), plain_linear(multiply.inputs[1])
        if gate is None or up is None or gate.x is not up.x or gate.gated:
            continue
        if (split := split_of(gate.weight)) == split_of(up.weight):
            name, split = (
                sibling_name(gate, "gate_up_proj"),
                dataclasses.replace(split, rows_each=2),
            )
            fields = merged_fields(graph, name, [gate, up], interleaved, split)
            Linear.replace(multiply, name, gated=1, **fields)


def fuse_soft_caps(graph: ir.Graph) -> None:
    for node in g.nodes_of(graph, "trtstack.SoftCap"):
        if (linear := plain_linear(node.inputs[0])) and node.outputs[0].is_graph_output():
            linear.absorb(node, soft_cap=g.attributes_of(node)["cap"])


def plain_linear(value: ir.Value | None) -> Linear | None:
    """The Linear with no activation that makes a value for a single reader."""
    linear = Linear.private_producer(value)
    return linear if linear and g.attributes_of(linear) == {"activation": "identity"} else None


def sibling_name(node: ir.Node, name: str) -> str:
    return f"{str(node.name).rpartition('.')[0]}.{name}"


def merged_fields(
    graph: ir.Graph,
    name: str,
    linears: Sequence[Linear],
    merge: Callable[[str, Sequence[Parameter]], Parameter],
    split: Split,
) -> Fields:
    """Those of one Linear that does the work of several that read the same activation."""
    parts = {"weight": [g.parameter_of(linear.weight) for linear in linears]}
    if any(linear.bias is not None for linear in linears):
        parts["bias"] = [_bias_of(linear) for linear in linears]
    return linears[0].fields() | {
        field: declare_split(g.add_parameter(graph, merge(f"{name}.{field}", each)), split)
        for field, each in parts.items()
    }


def _bias_of(linear: Linear) -> Parameter:
    if linear.bias is not None:
        return g.parameter_of(linear.bias)
    return from_array("zeros", np.zeros(g.width_of(linear.output), np.float32))


def activation_name(op: str, approximate: str | None) -> str:
    """The plan's name for one of ONNX's activations."""
    if op == "Gelu":
        return "gelu_tanh" if approximate == "tanh" else "gelu"
    return {"Swish": "silu", "Relu": "relu"}[op]
