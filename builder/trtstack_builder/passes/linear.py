"""A Linear takes in its bias, activation, gate and soft cap."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import Parameter, from_array, interleaved, row_range
from trtstack_builder.graph.splits import Split, by_outputs, declare_split, split_of
from trtstack_builder.operations import Columns, Elementwise, Linear
from trtstack_builder.operations.operation import Fields

_PLAIN = {"activation": "identity"}


def fuse_biases(graph: ir.Graph) -> None:
    for node in Elementwise.all_in(graph):
        fuse_bias(node)


def fuse_bias(node: Elementwise) -> None:
    if node.bias is not None and (linear := plain_linear(node.x)) and linear.bias is None:
        linear.absorb(node, bias=node.bias)


def unstack(graph: ir.Graph) -> None:
    """A product that is only read in parts becomes one for each, which fuse like any others."""
    for linear in Linear.all_in(graph):
        readers = linear.output.consumers()
        cuts = [cut for cut in readers if isinstance(cut, Columns) and len(cut.sources) == 1]
        for cut in cuts if len(cuts) == len(readers) else ():
            [piece], fields = cut.pieces, linear.fields()
            for field in ("weight", "bias") if linear.bias is not None else ("weight",):
                whole = g.parameter_of(fields[field])
                part = row_range(f"{cut.name}.{field}", whole, piece.first, piece.width)
                fields[field] = g.add_parameter(graph, part)
                declare_split(fields[field], by_outputs(*cut.flow().writes))
            Linear.replace(cut, linear.name, **fields)


def fuse_activations(graph: ir.Graph) -> None:
    for node in Elementwise.all_in(graph):
        if node.activation and (linear := plain_linear(node.x)) and not linear.flow().is_partial:
            linear.absorb(node, activation=node.activation)


def fuse_gates(graph: ir.Graph) -> None:
    """activation(gate(x)) * up(x) becomes one product whose rows alternate gate and up."""
    for multiply in Elementwise.all_in(graph):
        gate, up = Linear.private_producer(multiply.x), plain_linear(multiply.factor)
        if gate is None or up is None or gate.x is not up.x or gate.gated:
            continue
        if (split := split_of(gate.weight)) == split_of(up.weight) and not split.inputs:
            name = sibling_name(gate, "gate_up_proj")
            split = dataclasses.replace(split, rows_each=2)
            fields = merged_fields(graph, name, [gate, up], interleaved, split)
            Linear.replace(multiply, name, gated=1, **fields)


def fuse_soft_caps(graph: ir.Graph) -> None:
    for node in Elementwise.all_in(graph):
        head = Linear.private_producer(node.x)
        if node.soft_cap and node.output.is_graph_output() and head:
            head.absorb(node, soft_cap=node.soft_cap)


def plain_linear(value: ir.Value | None) -> Linear | None:
    """The Linear with no activation that makes a value for a single reader. The head is none."""
    linear = Linear.private_producer(value)
    is_plain = linear and not linear.is_head and g.attributes_of(linear) == _PLAIN
    return linear if is_plain else None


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
    return {"Swish": "silu", "Relu": "relu", "trtstack.SquaredRelu": "relu2"}[op]
