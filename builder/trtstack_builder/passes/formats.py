"""Decides how each weight matrix is stored."""

from collections import Counter
from collections.abc import Callable

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.errors import Notify
from trtstack_builder.operations import role_of
from trtstack_builder.quantize.formats import MatrixFormat, Role

_KEY = "weight_format"


def assign_formats(
    graph: ir.Graph, choose: Callable[[str, Role, int], MatrixFormat], notify: Notify
) -> None:
    """Marks each matrix with what `choose` gives for its name, role and number of columns."""
    fallbacks: Counter[str] = Counter()
    for value in graph.initializers.values():
        parameter = g.parameter_of(value)
        if len(parameter.dims) == 2:
            value.meta[_KEY] = chosen = choose(str(value.name), role_of(value), parameter.columns)
            if chosen.caveat is not None and parameter.prequantized is None:
                fallbacks[chosen.caveat] += 1
    for caveat, count in fallbacks.items():
        notify(f"{caveat} ({count} of the model's matrices)")


def format_of(weight: ir.Value) -> MatrixFormat:
    chosen: MatrixFormat = weight.meta[_KEY]
    return chosen
