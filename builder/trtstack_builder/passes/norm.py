"""Norms become a Norm, which takes in the addition before it."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import scaled
from trtstack_builder.operations import Norm

_KINDS = {"RMSNormalization": "rms", "LayerNormalization": "layer"}


def fold_norm_scales(graph: ir.Graph) -> None:
    """A factor on a norm's result goes into its scale and bias."""
    for norm in g.nodes_of(graph, *_KINDS):
        match norm.outputs[0].consumers():
            case [reader] if g.op_of(reader) == "trtstack.Scale":
                x, *vectors = filter(None, norm.inputs)
                factor, attributes = g.attributes_of(reader)["factor"], g.attributes_of(norm)
                new = [g.add_parameter(graph, scaled(g.parameter_of(v), factor)) for v in vectors]
                results = g.twins(reader.outputs)
                node = g.make_node(norm.op_type, str(norm.name), [x, *new], results, **attributes)
                g.replace(reader, reader.outputs, node)


def fuse_residuals(graph: ir.Graph) -> None:
    """The sum is a second output, but only where something besides the norm reads it."""
    for norm in g.nodes_of(graph, *_KINDS):
        x, scale, bias = g.operand(norm, 0), *(*norm.inputs[1:], None)[:2]
        fields = g.attributes_of(norm) | {"kind": _KINDS[norm.op_type], "x": x}
        at, results, add = norm, [norm.outputs[0]], x.producer()
        if add is not None and g.op_of(add) == "Add" and not any(map(g.is_parameter, add.inputs)):
            at = add  # so that the sum still precedes all of its readers
            fields["residual"], fields["x"] = add.inputs
            if len(x.uses()) > 1:
                results.append(x)
        g.replace(at, results, Norm(norm.name, g.twins(results), scale=scale, bias=bias, **fields))
