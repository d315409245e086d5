"""The conventions of a model's ONNX graph, and the few tools that edit one.

An activation is [rows, width], with a row for each packed token of a step or, once selected, for
each token that wants logits.
"""

from collections.abc import Sequence
from typing import Any, TypeGuard

import onnx_ir as ir

from trtstack_builder.graph.parameter import Parameter, from_array

DOMAIN = "trtstack"
OPSETS = {"": 24, DOMAIN: 1}

# The graph's inputs, and the two kinds of rows.
INPUT_IDS, POSITIONS, OUTPUT_ROWS = "input_ids", "positions", "output_rows"
TOKENS, OUTPUTS = "tokens", "outputs"


def activation(name: str, rows: str, width: int) -> ir.Value:
    return ir.val(name, ir.DataType.FLOAT, [rows, width])


def make_node(
    op: str,
    name: str,
    inputs: Sequence[ir.Value | None],
    outputs: Sequence[ir.Value],
    **attributes: Any,
) -> ir.Node:
    """`op` is a standard operation, such as "Add", or one of ours, such as "trtstack.Rotary"."""
    domain, _, op_type = op.rpartition(".")
    return ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)


def add_parameter(graph: ir.Graph, parameter: Parameter) -> ir.Value:
    value = ir.val(parameter.name, parameter.dtype, parameter.shape, const_value=parameter)
    graph.register_initializer(value)
    return value


def part_of_vector(
    vector: ir.Value | None, own: range, count: int, columns: slice = slice(None)
) -> ir.Value | None:
    """A rank's, where each of `count` heads or experts has a row of its numbers."""
    if vector is None:
        return None
    rows = parameter_of(vector).numpy().reshape(count, -1)
    part = from_array(str(vector.name), rows[own.start : own.stop, columns].ravel())
    return ir.val(part.name, part.dtype, part.shape, const_value=part)


def op_of(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operation requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def is_parameter(value: ir.Value | None) -> TypeGuard[ir.Value]:
    return value is not None and value.const_value is not None


def is_matrix(value: ir.Value | None) -> TypeGuard[ir.Value]:
    return is_parameter(value) and len(parameter_of(value).dims) == 2


def parameter_of(value: ir.Value) -> Parameter:
    assert isinstance(value.const_value, Parameter)
    return value.const_value


def rows_of(value: ir.Value) -> str:
    assert value.shape is not None
    return str(value.shape[0])


def width_of(value: ir.Value) -> int:
    width = None if value.shape is None else value.shape[-1]
    assert isinstance(width, int)
    return width


def twins(values: Sequence[ir.Value]) -> list[ir.Value]:
    return [activation(str(old.name), rows_of(old), width_of(old)) for old in values]


def replace(at: ir.Node, results: Sequence[ir.Value], node: ir.Node) -> None:
    """Puts `node`, which makes twins of `results`, before `at`. Removes what that leaves unused."""
    graph = at.graph
    assert graph is not None
    graph.insert_before(at, node)
    for old, new in zip(results, node.outputs, strict=True):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    for old in results:
        _remove_if_unused(graph, old)


def bypass(old: ir.Value, new: ir.Value) -> None:
    """The readers of `old` read `new` instead. Removes what that leaves unused."""
    assert old.graph is not None
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    _remove_if_unused(old.graph, old)


def _remove_if_unused(graph: ir.Graph, value: ir.Value) -> None:
    node = value.producer()
    if node is None:
        if value.is_initializer() and not value.uses():
            del graph.initializers[str(value.name)]
    elif node.graph is graph and not any(v.uses() or v.is_graph_output() for v in node.outputs):
        inputs = [source for source in node.inputs if source is not None]
        graph.remove(node, safe=True)
        for source in inputs:
            _remove_if_unused(graph, source)
