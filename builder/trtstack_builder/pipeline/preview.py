"""What a build's config and options tell of it, and what measurements may change about it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.source import Source
from trtstack_builder.models.network import Dimensions
from trtstack_builder.operations import role_of
from trtstack_builder.passes.formats import format_of
from trtstack_builder.quantize.calibration import Calibration
from trtstack_builder.quantize.formats import Role, WeightFormat
from trtstack_builder.quantize.weight import ElementType


@dataclass(frozen=True)
class Matrix:
    name: str
    role: Role
    rows: int
    columns: int
    format: WeightFormat

    @property
    def unit(self) -> str:
        """Names the matrices that must share a format: a layer's gate_ups, its downs, or one."""
        return (
            re.sub(r"\.\d+(\.\w+\.weight)$", r"\1", self.name)
            if self.role == "expert"
            else self.name
        )

    @property
    def stored_bytes(self) -> int:
        """But for a target's padding."""
        return self.rows * self.format.bytes_per_row(self.columns)


@dataclass(frozen=True)
class BuildPreview:
    source: Source
    architecture: str
    dims: Dimensions
    matrices: tuple[Matrix, ...]
    text_files: Mapping[str, bytes]  # the tokenizer's, as the engine will hold them
    is_prequantized: bool

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in self.text_files

    @property
    def stored_bytes(self) -> int:
        return sum(matrix.stored_bytes for matrix in self.matrices)


@dataclass(frozen=True)
class Tuning:
    """All of this takes running a model, which the builder leaves to `trtstack.quality`."""

    calibration: Calibration | None = None
    qformats: Mapping[str, str] = field(default_factory=dict)  # by matrix: replaces --qformat
    # Sees the finished engine before it is installed, and returns entries for its config.json.
    assess: Callable[[Path], dict[str, Any]] | None = None
    flags: tuple[str, ...] = ()  # of `trtstack build`: those that asked for this tuning
    texts: tuple[Path, ...] = ()  # that it was tuned on: the engine is no more public than they are


def matrices_of(graph: ir.Graph, imported: ElementType | None) -> tuple[Matrix, ...]:
    """Those of a fused graph whose formats are assigned. A quantized checkpoint has its own."""

    def stored_as(matrix: ir.Value) -> WeightFormat:
        if imported and role_of(matrix) in ("linear", "expert"):
            return WeightFormat(imported)
        return format_of(matrix)

    return tuple(
        Matrix(name, role_of(v), p.rows, p.columns, stored_as(v))
        for name, v in graph.initializers.items()
        if len((p := g.parameter_of(v)).dims) == 2
    )
