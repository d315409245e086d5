"""The sizes and formats of a fused graph's matrices, which are known before any is read."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.operations import Experts, role_of
from trtstack_builder.passes.formats import format_of
from trtstack_builder.quantize.formats import MatrixFormat, Role
from trtstack_builder.quantize.weight import ElementType


@dataclass(frozen=True)
class Matrix:
    name: str
    role: Role
    rows: int
    columns: int
    format: MatrixFormat

    @property
    def unit(self) -> str:
        """Names the matrices that must share a format: a layer's gate_ups, its downs, or one."""
        without_expert = re.sub(r"\.\d+(\.\w+\.weight)$", r"\1", self.name)
        return without_expert if self.role == "expert" else self.name

    @property
    def stored_bytes(self) -> int:
        """But for a target's padding."""
        return self.rows * self.format.bytes_per_row(self.columns)


def matrices_of(
    graph: ir.Graph, imported: Callable[[Role], ElementType] | None
) -> tuple[Matrix, ...]:
    """Those of a fused graph whose formats are assigned. A quantized checkpoint has its own."""

    def stored_as(matrix: ir.Value) -> MatrixFormat:
        if imported and role_of(matrix) in ("linear", "expert"):
            return MatrixFormat(imported(role_of(matrix)))
        return format_of(matrix)

    copies = {m: node.copies for node in Experts.all_in(graph) for m in node.matrices}
    return tuple(
        Matrix(name, role_of(v), p.rows * (copies.get(v) or 1), p.columns, stored_as(v))
        for name, v in graph.initializers.items()
        if len((p := g.parameter_of(v)).dims) == 2
    )
