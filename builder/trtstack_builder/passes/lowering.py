"""Turns each plain node into an operation of its own. The graph can then be built, if slowly."""

from itertools import accumulate

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.errors import BuildError
from trtstack_builder.graph.parameter import concatenated, picked
from trtstack_builder.graph.splits import VOCABULARY, declare_split
from trtstack_builder.operations import (
    Attention,
    Columns,
    Elementwise,
    Embedding,
    Linear,
    Norm,
    Operation,
    SelectRows,
)
from trtstack_builder.operations.columns import Piece
from trtstack_builder.operations.operation import Fields, layout_of
from trtstack_builder.passes.experts import lower_mixture
from trtstack_builder.passes.linear import activation_name

_NORMS = {"RMSNormalization": "rms", "trtstack.HeadNorm": "rms", "LayerNormalization": "layer"}


def lower(graph: ir.Graph) -> None:
    for node in list(graph):
        # A family may emit an operation itself, and a CacheWrite goes with its Attend.
        if not isinstance(node, Operation) and g.op_of(node) != "trtstack.CacheWrite":
            _lower(graph, node)
    for each in Operation.all_in(graph):
        reads = [layout_of(x) for x in each.inputs if x is not None and x.producer()]
        if VOCABULARY in reads and not isinstance(each, Elementwise):
            raise BuildError(f"only elementwise operations can read the logits, not {each.name}")


def _lower(graph: ir.Graph, node: ir.Node) -> None:
    op, x, settings = g.op_of(node), g.operand(node, 0), g.attributes_of(node)
    if op == "Gather":
        _lower_gather(graph, node)
    elif op == "Gemm":
        Linear.replace(node, node.name, x=x, weight=node.inputs[1], activation="identity")
    elif op == "trtstack.GemmPart":
        _lower_product_part(graph, node)
    elif op in _NORMS:
        vectors = dict(zip(("scale", "bias"), node.inputs[1:], strict=False))
        Norm.replace(node, node.name, x=x, kind=_NORMS[op], **vectors, **settings)
    elif op == "trtstack.Split":
        _lower_split(node)
    elif op == "trtstack.Attend":
        _lower_attention(graph, node)
    elif op == "trtstack.Mixture":
        lower_mixture(graph, node)
    else:
        Elementwise.replace(node, node.name, **{"x": x} | _elementwise_fields(node))


def _elementwise_fields(node: ir.Node) -> Fields:
    settings = g.attributes_of(node)
    match g.op_of(node):
        case "Add" | "Mul" as op:
            x, other = sorted((g.operand(node, 0), g.operand(node, 1)), key=g.is_parameter)
            fields = ("addend", "bias") if op == "Add" else ("factor", "gains")
            return {"x": x, fields[g.is_parameter(other)]: other}
        case "Swish" | "Gelu" | "Relu" | "trtstack.SquaredRelu":
            return {"activation": activation_name(g.op_of(node), settings.get("approximate"))}
        case "trtstack.Scale":
            return {"scale": settings["factor"]}
        case "trtstack.SoftCap":
            return {"soft_cap": settings["cap"]}
        case "trtstack.Rotary" | "trtstack.PositionScale":
            names = ("positions", "frequencies", "long_frequencies")
            return dict(zip(names, node.inputs[1:], strict=False)) | settings
    raise BuildError(f"no target can run {g.op_of(node)} ({node.name})")


def _lower_gather(graph: ir.Graph, node: ir.Node) -> None:
    source, indices = g.operand(node, 0), g.operand(node, 1)
    if indices.name == g.OUTPUT_ROWS:
        SelectRows.replace(node, node.name, x=source, rows=indices)
    elif indices.name == g.INPUT_IDS:
        Embedding.replace(node, node.name, table=source, input_ids=indices)
    else:  # the tokens' own embeddings, times zero, plus those of their positions
        tokens = next((each.fields() for each in Embedding.all_in(graph)), None)
        if tokens is None or g.width_of(tokens["table"]) != g.width_of(source):
            raise BuildError(f"{node.name} must come after a token embedding of the same width")
        own = {"scale": 0.0, "position_table": source, "positions": indices}
        Embedding.replace(node, node.name, **tokens | own)


def _lower_product_part(graph: ir.Graph, node: ir.Node) -> None:
    """Only now is it known which matrices are quantized."""
    name, facts = f"{node.name}.weight", node.outputs[0].meta
    first, *rest = (g.parameter_of(g.operand(node, i)) for i in range(1, len(node.inputs)))
    whole = concatenated(name, [first, *rest]) if rest else first
    weight = declare_split(
        g.add_parameter(graph, picked(name, whole, facts["rows"])), facts["split"]
    )
    Linear.replace(node, node.name, x=node.inputs[0], weight=weight, activation="identity")


def _lower_split(node: ir.Node) -> None:
    x, parts = g.operand(node, 0), list(node.outputs)
    layout, widths = layout_of(x), [g.width_of(part) for part in parts]
    if len(layout) not in (0, len(parts)):
        raise BuildError(f"{node.name} makes {len(parts)} parts of what is split by {layout}")
    for index, first in enumerate(accumulate(widths[:-1], initial=0)):
        if parts[index].uses():
            [twin], piece = g.twins([parts[index]]), Piece(x, first, widths[index], 0)
            g.replace(node, [parts[index]], Columns.of(twin, [piece], layout[index : index + 1]))


def _lower_attention(graph: ir.Graph, attend: ir.Node) -> None:
    write = g.operand(attend, 1).producer()
    assert write is not None
    fields = g.attributes_of(attend) | g.attributes_of(write)
    fields |= zip(("positions", "sinks"), attend.inputs[2:], strict=False)
    parts = [g.operand(attend, 0)]
    parts += [] if fields["shares_kv"] else [g.operand(write, 0), g.operand(write, 1)]
    *places, width = accumulate(map(g.width_of, parts), initial=0)
    qkv = g.activation(f"{attend.name}.qkv", g.TOKENS, width)
    pieces = [Piece(x, 0, g.width_of(x), place) for x, place in zip(parts, places, strict=True)]
    graph.insert_before(attend, Columns.of(qkv, pieces, sum(map(layout_of, parts), ())))
    Attention.replace(attend, attend.name, qkv=qkv, **fields)
