"""Q, K and V come from one product, and one Attention does the rest."""

from dataclasses import dataclass

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import concatenated
from trtstack_builder.graph.splits import by_outputs, split_of
from trtstack_builder.operations import Attention, Linear
from trtstack_builder.passes.linear import merged_fields, plain_linear, sibling_name


@dataclass(frozen=True)
class _Sources:
    """What an Attend reads, seen through its cache write and whatever is done to both Q and K."""

    qkv: list[ir.Value]
    cache_write: ir.Node
    rotations: list[ir.Node]  # Q's and K's, or neither
    norms: list[ir.Node]


def fuse_qkv(graph: ir.Graph) -> None:
    for attend in g.nodes_of(graph, "trtstack.Attend"):
        sources = _sources_of(attend)
        linears = [node for value in sources.qkv if (node := plain_linear(value)) is not None]
        if len(linears) != 3 or len({linear.x for linear in linears}) != 1:
            continue
        name = sibling_name(linears[0], "qkv_proj")
        qkv = g.activation(name, g.TOKENS, sum(map(g.width_of, sources.qkv)))
        layout = [dimension for linear in linears for dimension in split_of(linear.weight).outputs]
        fields = merged_fields(graph, name, linears, concatenated, by_outputs(*layout))
        graph.insert_before(linears[0], Linear(name, [qkv], **fields))
        split = g.make_node("trtstack.SplitQkv", f"{name}.split", [qkv], g.twins(sources.qkv))
        g.replace(linears[0], sources.qkv, split)


def fuse_attention(graph: ir.Graph) -> None:
    for attend in g.nodes_of(graph, "trtstack.Attend"):
        sources = _sources_of(attend)
        split = sources.qkv[0].producer()
        if split is None or g.op_of(split) != "trtstack.SplitQkv":
            continue
        if list(split.outputs) != sources.qkv:
            continue
        fields = g.attributes_of(attend) | g.attributes_of(sources.cache_write)
        if sources.rotations:
            rotary, settings = sources.rotations[0], g.attributes_of(sources.rotations[0])
            fields.update(frequencies=rotary.inputs[2], rope_magnitude=settings["magnitude"])
            if length := settings.get("max_short_length"):
                fields.update(long_frequencies=rotary.inputs[3], max_short_length=length)
        if sources.norms:
            fields["q_norm"], fields["k_norm"] = (norm.inputs[1] for norm in sources.norms)
            fields["qk_epsilon"] = g.attributes_of(sources.norms[0])["epsilon"]
        fields.update(qkv=split.inputs[0], positions=attend.inputs[2])
        Attention.replace(attend, attend.name, **fields)


def _sources_of(attend: ir.Node) -> _Sources:
    write = g.operand(attend, 1).producer()
    assert write is not None
    qk, rotations = _see_through("trtstack.Rotary", [g.operand(attend, 0), g.operand(write, 0)])
    qk, norms = _see_through("trtstack.HeadNorm", qk)
    return _Sources([*qk, g.operand(write, 1)], write, rotations, norms)


def _see_through(op: str, qk: list[ir.Value]) -> tuple[list[ir.Value], list[ir.Node]]:
    """Q and K before `op`, and its two nodes, if it makes both with the same settings."""
    q, k = (g.private_producer(value, op) for value in qk)
    if q is None or k is None:
        return qk, []
    if g.attributes_of(q) != g.attributes_of(k) or q.inputs[2:] != k.inputs[2:]:
        return qk, []
    return [g.operand(q, 0), g.operand(k, 0)], [q, k]
