"""Rewrites of the graph. Each takes a graph and changes it in place."""

import onnx_ir as ir

from trtstack_builder.passes.attention import fuse_attention, fuse_qkv
from trtstack_builder.passes.embedding import fuse_embeddings
from trtstack_builder.passes.experts import fuse_experts
from trtstack_builder.passes.linear import (
    fuse_activations,
    fuse_biases,
    fuse_gates,
    fuse_soft_caps,
    unstack,
)
from trtstack_builder.passes.norm import fold_norm_scales, fuse_residuals
from trtstack_builder.passes.rows import hoist_row_selection

_FUSIONS = (
    fuse_embeddings,
    unstack,
    fuse_biases,
    fuse_activations,
    fuse_gates,
    fuse_soft_caps,
    fuse_experts,
    fuse_qkv,
    fuse_attention,
    fold_norm_scales,
    fuse_residuals,
    hoist_row_selection,
)


def fuse(graph: ir.Graph) -> None:
    """Turns plain operations into those of `trtstack_builder.operations`."""
    for fusion in _FUSIONS:
        fusion(graph)
