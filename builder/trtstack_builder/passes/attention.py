"""Q, K and V come from one product, and Attention(qkv, positions, frequencies?) does the rest."""

from dataclasses import dataclass

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.parameter import concatenated
from trtstack_builder.passes.linear import LINEAR, merged_inputs, plain_linear, sibling_name


@dataclass(frozen=True)
class _Sources:
    """What an Attend reads, seen through its cache write and any rotation of both Q and K."""

    qkv: list[ir.Value]
    cache_write: ir.Node
    inverse_frequencies: ir.Value | None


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
        if list(split.outputs) == sources.qkv:
            inputs = [split.inputs[0], attend.inputs[2], sources.inverse_frequencies]
            attributes = g.attributes_of(attend) | g.attributes_of(sources.cache_write)
            op = "trtstack.Attention"
            g.replace(graph, attend, attend.outputs, op, attend.name, inputs, **attributes)


def _sources_of(attend: ir.Node) -> _Sources:
    write = g.operand(attend, 1).producer()
    assert write is not None
    q, k, v = g.operand(attend, 0), g.operand(write, 0), g.operand(write, 1)
    q_rotary, k_rotary = (g.private_producer(value, "trtstack.Rotary") for value in (q, k))
    if q_rotary is None or k_rotary is None or q_rotary.inputs[2] is not k_rotary.inputs[2]:
        return _Sources([q, k, v], write, None)
    return _Sources([g.operand(q_rotary, 0), g.operand(k_rotary, 0), v], write, q_rotary.inputs[2])
