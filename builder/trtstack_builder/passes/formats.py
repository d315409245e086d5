"""Decides how each weight matrix is stored."""

from collections import Counter
from collections.abc import Callable

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.errors import Notify
from trtstack_builder.quantize.formats import Role, WeightFormat

_KEY = "weight_format"


def assign_formats(
    graph: ir.Graph, choose: Callable[[Role, int], WeightFormat], notify: Notify
) -> None:
    """Marks each matrix with what `choose` gives for its role and number of columns."""
    fallbacks: Counter[str] = Counter()
    for value in graph.initializers.values():
        parameter = g.parameter_of(value)
        if len(parameter.dims) == 2:
            value.meta[_KEY] = chosen = choose(_role_of(value), parameter.columns)
            if chosen.caveat is not None:
                fallbacks[chosen.caveat] += 1
    for caveat, count in fallbacks.items():
        notify(f"{caveat} ({count} of the model's matrices)")


def format_of(weight: ir.Value) -> WeightFormat:
    chosen: WeightFormat = weight.meta[_KEY]
    return chosen


def _role_of(weight: ir.Value) -> Role:
    node, index = next(iter(weight.uses()))
    if g.op_of(node) == "trtstack.Embedding":
        return "vocabulary" if index == 0 else "positions"
    return "vocabulary" if node.outputs[0].is_graph_output() else "linear"
