"""Q, K and V come from one product, and one operation does the rest:

Attention(qkv, positions, frequencies?, q_norm_scale?, k_norm_scale?, long_frequencies?)
"""

from dataclasses import dataclass

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.parameter import concatenated
from trtstack_builder.passes.linear import LINEAR, merged_inputs, plain_linear, sibling_name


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
        if len(linears) != 3 or len({linear.inputs[0] for linear in linears}) != 1:
            continue
        name = sibling_name(linears[0], "qkv_proj")
        qkv = g.activation(name, g.TOKENS, sum(map(g.width_of, sources.qkv)))
        inputs = merged_inputs(graph, name, linears, concatenated)
        fused = g.make_node(LINEAR, name, inputs, [qkv], **g.attributes_of(linears[0]))
        graph.insert_before(linears[0], fused)
        g.replace(graph, linears[0], sources.qkv, "trtstack.SplitQkv", f"{name}.split", [qkv])


def fuse_attention(graph: ir.Graph) -> None:
    for attend in g.nodes_of(graph, "trtstack.Attend"):
        sources = _sources_of(attend)
        split = sources.qkv[0].producer()
        if split is None or g.op_of(split) != "trtstack.SplitQkv":
            continue
        if list(split.outputs) != sources.qkv:
            continue
        inputs = [split.inputs[0], attend.inputs[2], None, None, None, None]
        attributes = g.attributes_of(attend) | g.attributes_of(sources.cache_write)
        if sources.rotations:
            rotary, settings = sources.rotations[0], g.attributes_of(sources.rotations[0])
            inputs[2], attributes["rope_magnitude"] = rotary.inputs[2], settings["magnitude"]
            if "max_short_length" in settings:
                inputs[5] = rotary.inputs[3]
                attributes["max_short_length"] = settings["max_short_length"]
        if sources.norms:
            inputs[3:5] = [norm.inputs[1] for norm in sources.norms]
            attributes["qk_epsilon"] = g.attributes_of(sources.norms[0])["epsilon"]
        op = "trtstack.Attention"
        g.replace(graph, attend, attend.outputs, op, attend.name, inputs, **attributes)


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
