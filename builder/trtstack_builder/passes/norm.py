"""Norms become a Norm, which takes in the addition before it."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.operations import Norm

_KINDS = {"RMSNormalization": "rms", "LayerNormalization": "layer"}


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
