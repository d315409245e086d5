"""Gives each Attention the calibrated scales of its FP8 cache."""

from collections.abc import Callable

import onnx_ir as ir

from trtstack_builder import graph as g


def set_kv_scales(graph: ir.Graph, scales_of: Callable[[str], tuple[float, float] | None]) -> None:
    """`scales_of` takes an attention's name in the checkpoint, and gives K's scale and V's."""
    for node in g.nodes_of(graph, "trtstack.Attention"):
        if (scales := scales_of(str(node.name))) is not None:
            for name, scale in zip(("k_scale", "v_scale"), scales, strict=True):
                node.attributes[name] = ir.AttrFloat32(name, scale)
