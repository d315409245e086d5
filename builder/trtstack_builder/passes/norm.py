"""Norms become Norm(x, residual?, scale, bias?), which takes in the addition before it."""

import onnx_ir as ir

from trtstack_builder import graph as g

_KINDS = {"RMSNormalization": "rms", "LayerNormalization": "layer"}


def fuse_residuals(graph: ir.Graph) -> None:
    """The sum is a second output, but only where something besides the norm reads it."""
    for norm in g.nodes_of(graph, *_KINDS):
        x, scale, bias = g.operand(norm, 0), *(*norm.inputs[1:], None)[:2]
        results, summands = [norm.outputs[0]], [x, None]
        add = x.producer()
        if add is not None and g.op_of(add) == "Add" and not any(map(g.is_parameter, add.inputs)):
            residual, branch = add.inputs
            summands = [branch, residual]
            if len(x.uses()) > 1:
                results.append(x)
        # At the addition's place, so that the sum still precedes all of its readers.
        at = add if add is not None and summands[1] is not None else norm
        attributes = g.attributes_of(norm) | {"kind": _KINDS[norm.op_type]}
        inputs = [*summands, scale, bias]
        g.replace(graph, at, results, "trtstack.Norm", norm.name, inputs, **attributes)
