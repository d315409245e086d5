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

_ROTATION = ("frequencies", "long_frequencies", "rope_magnitude", "max_short_length")


def fuse_query_scales(graph: ir.Graph) -> None:
    for attention, join in _attentions(graph):
        if (q := Elementwise.private_producer(join.sources[0])) and q.position_beta is not None:
            fields = {"position_beta": q.position_beta, "position_period": q.position_period}
            _take_in(attention, [q], fields)


def fold_interleaving(graph: ir.Graph) -> None:
    """Scores stay the same when Q's and K's rows move alike, to where the halves pair up."""
    for _, join in _attentions(graph):
        rotations = _rotations(join)
        linears = [linear for each in rotations if (linear := plain_linear(each.x))]
        if len(linears) < 2 or not rotations[0].interleaved:
            continue
        turned = 2 * g.width_of(rotations[0].fields()["frequencies"])
        order = np.r_[0:turned:2, 1:turned:2, turned : rotations[0].head_size]
        for rotation, linear in zip(rotations, linears, strict=True):
            for value in filter(g.is_parameter, linear.inputs):
                value.const_value = reordered(g.parameter_of(value), order)
            rotation.interleaved = 0


def fuse_rotations(graph: ir.Graph) -> None:
    for attention, join in _attentions(graph):
        if (rotations := _rotations(join)) and not rotations[0].interleaved:
            _take_in(attention, rotations, {key: getattr(rotations[0], key) for key in _ROTATION})


def fuse_head_norms(graph: ir.Graph) -> None:
    for attention, join in _attentions(graph):
        q, k = map(Norm.private_producer, join.sources[:2])
        if q and k and q.head_size and g.attributes_of(q) == g.attributes_of(k):
            fields = {"q_norm": q.scale, "k_norm": k.scale, "qk_epsilon": q.epsilon}
            _take_in(attention, [q, k], fields)


def fuse_qkv(graph: ir.Graph) -> None:
    for _, join in _attentions(graph):
        cuts = [cut.pieces[0] for x in join.sources if (cut := Columns.private_producer(x))]
        linears = [linear for x in join.sources if (linear := plain_linear(x))]
        is_stacked = len(cuts) == 3 and len(cuts[0].input.uses()) == 3
        if is_stacked and [cut[:2] for cut in cuts] == [(cuts[0][0], p.place) for p in join.pieces]:
            g.bypass(join.output, cuts[0].input)
        elif len(linears) == 3 and len({linear.x for linear in linears}) == 1:
            name, split = sibling_name(linears[0], "qkv_proj"), by_outputs(*join.flow().writes)
            Linear.replace(join, name, **merged_fields(graph, name, linears, concatenated, split))


def _attentions(graph: ir.Graph) -> Iterator[tuple[Attention, Columns]]:
    """Each, with what joins its Q, K and V."""
    for attention in Attention.all_in(graph):
        if join := Columns.private_producer(attention.qkv):
            yield attention, join


def _rotations(join: Columns) -> list[Elementwise]:
    """Q's and K's if they are alike, and otherwise neither."""
    q, k = map(Elementwise.private_producer, join.sources[:2])
    if q and k and q.frequencies is not None and q.fields() | {"x": k.x} == k.fields():
        return [q, k]
    return []


def _take_in(attention: Attention, nodes: Sequence[Operation], fields: Fields) -> None:
    attention.absorb(attention, **fields)
    for node in nodes:
        g.bypass(node.output, g.operand(node, 0))
