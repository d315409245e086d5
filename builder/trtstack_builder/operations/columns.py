"""Pieces of activations, placed side by side. A column that no piece covers is zero."""

from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.splits import Layout
from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, Setting


class Piece(NamedTuple):
    input: ir.Value
    first: int  # of the input's columns
    width: int
    place: int  # the output's column where it starts


class Columns(Operation):
    is_row_wise = True
    sources = Input[tuple[ir.Value, ...]](repeats=True)
    spans = Setting[Sequence[int]]()  # each piece's first, width and place
    layout = Setting[str]()  # the output's dimensions, with spaces between

    @classmethod
    def of(cls, output: ir.Value, pieces: Sequence[Piece], layout: Layout) -> Self:
        sources = [piece.input for piece in pieces]
        spans = [number for piece in pieces for number in piece[1:]]
        return cls(output.name, [output], sources=sources, spans=spans, layout=" ".join(layout))

    @property
    def pieces(self) -> list[Piece]:
        return [Piece(x, *self.spans[3 * i : 3 * i + 3]) for i, x in enumerate(self.sources)]

    @property
    def has_gaps(self) -> bool:
        return sum(piece.width for piece in self.pieces) < g.width_of(self.output)

    def plan_fields(self, plan: Plan) -> Fields:
        return {"op": "columns", "pieces": [piece._asdict() for piece in self.pieces]}

    def flow(self) -> Flow:
        return Flow(reads=None, writes=cast(Layout, tuple(self.layout.split())))

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        """Only a rank's has gaps."""
        parts = [values[x][..., at : at + width] for x, at, width, _ in self.pieces]
        return [math.xp.concatenate(parts, axis=-1)]
