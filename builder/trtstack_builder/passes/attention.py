"""An Attention takes in what is done to Q and K, and one product makes all that it reads."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import concatenated, reordered
from trtstack_builder.graph.splits import by_outputs
from trtstack_builder.operations import Attention, Columns, Elementwise, Linear, Norm, Operation
from trtstack_builder.operations.operation import Fields
from trtstack_builder.passes.linear import merged_fields, plain_linear, sibling_name

_ROTATION = ("frequencies", "long_frequencies", "rope_magnitude", "rope_axes", "max_short_length")
_POSITION_SCALE = ("position_beta", "position_period", "position_offset")


def fuse_query_scales(graph: ir.Graph) -> None:
    for attention, join in _attentions(graph):
        if (q := Elementwise.private_producer(join.sources[0])) and q.position_beta is not None:
            _take_in(attention, [q], {key: getattr(q, key) for key in _POSITION_SCALE})


def fold_interleaving(graph: ir.Graph) -> None:
    """Scores stay the same when Q's and K's rows move alike, to where the halves pair up."""
    for _, join in _attentions(graph):
        rotations = _rotations(join)
        makers = [nodes for each in rotations if (nodes := _product_and_norm(each.x))]
        if len(makers) < 2 or not rotations[0].interleaved:
            continue
        turned = 2 * g.width_of(rotations[0].fields()["frequencies"])
        order = np.r_[0:turned:2, 1:turned:2, turned : rotations[0].head_size]
        for rotation, nodes in zip(rotations, makers, strict=True):
            for value in (x for node in nodes for x in node.inputs if g.is_parameter(x)):
                value.const_value = reordered(g.parameter_of(value), order)
            rotation.interleaved = 0


def fuse_rotations(graph: ir.Graph) -> None:
    for attention, join in _attentions(graph):
        if (rotations := _rotations(join)) and not rotations[0].interleaved:
            _take_in(attention, rotations, {key: getattr(rotations[0], key) for key in _ROTATION})


def fuse_head_norms(graph: ir.Graph) -> None:
    for attention, join in _attentions(graph):
        q, *kv = map(Norm.private_producer, join.sources)
        k, v = kv or (q, None)
        if q and k and q.head_size and g.attributes_of(q) == g.attributes_of(k):
            fields = {"q_norm": q.scale, "k_norm": k.scale, "qk_epsilon": q.epsilon}
            norms = [q, k] if kv else [q]
            if v and g.attributes_of(v) == g.attributes_of(q) and _has_no_scale(v):
                norms, fields = [*norms, v], fields | {"normalizes_v": 1}
            _take_in(attention, norms, fields)


def fuse_qkv(graph: ir.Graph) -> None:
    for _, join in _attentions(graph):
        cuts = [cut.pieces[0] for x in join.sources if (cut := Columns.private_producer(x))]
        linears = [linear for x in join.sources if (linear := plain_linear(x))]
        is_stacked = len(cuts) == 3 and len(cuts[0].input.uses()) == 3
        if len(join.sources) == 1:
            g.bypass(join.output, join.sources[0])
        elif is_stacked and [cut[:2] for cut in cuts] == [
            (cuts[0][0], p.place) for p in join.pieces
        ]:
            g.bypass(join.output, cuts[0].input)
        elif len(linears) == 3 and len({linear.x for linear in linears}) == 1:
            name, split = sibling_name(linears[0], "qkv_proj"), by_outputs(*join.flow().writes)
            Linear.replace(join, name, **merged_fields(graph, name, linears, concatenated, split))


def link_shared_kv(graph: ir.Graph) -> None:
    """After the fusions, which would not take in what has a second reader."""
    attentions = Attention.all_in(graph)
    written = {node.layer: node.qkv for node in attentions if not node.shares_kv}
    for node in attentions:
        if node.shares_kv:
            node.absorb(node, shared_qkv=written[node.layer])


def _product_and_norm(x: ir.Value) -> list[Operation]:
    """The product that makes x, with any norm of its heads. Empty if anything else does."""
    norms = [norm] if (norm := Norm.private_producer(x)) and norm.head_size else []
    linear = plain_linear(norms[0].x if norms else x)
    return [linear, *norms] if linear else []


def _has_no_scale(norm: Norm) -> bool:
    scale = g.parameter_of(norm.scale)
    return not scale.sources and bool((scale.numpy() == 1).all())


def _attentions(graph: ir.Graph) -> Iterator[tuple[Attention, Columns]]:
    """Each, with what joins its Q, K and V, or passes on its Q alone."""
    for attention in Attention.all_in(graph):
        if join := Columns.private_producer(attention.qkv):
            yield attention, join


def _rotations(join: Columns) -> list[Elementwise]:
    """Q's and K's if they are alike, and otherwise neither."""
    q, *kv = map(Elementwise.private_producer, join.sources)
    k = kv[0] if kv else q
    if q and k and q.frequencies is not None and q.fields() | {"x": k.x} == k.fields():
        return [q, k] if kv else [q]
    return []


def _take_in(attention: Attention, nodes: Sequence[Operation], fields: Fields) -> None:
    attention.absorb(attention, **fields)
    for node in nodes:
        g.bypass(node.output, g.operand(node, 0))
