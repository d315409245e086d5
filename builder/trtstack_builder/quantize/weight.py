"""The one description of a weight matrix that quantizers, importers and targets share."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

ElementType = Literal[
    "float32", "float16", "bfloat16", "float8_e4m3", "int8", "int4", "lut4", "mxfp4", "nvfp4"
]
ActivationFormat = Literal[
    "unquantized",
    "int8_blocks",
    "int8_mixed",
    "float8_rows",
    "float8_static",
    "int8_static",
    "float8_blocks",
    "float4_blocks",
]
Table = tuple[int, ...]  # lut4's levels: 16 ascending integers from -64 to 63

# Their values are codes from 0 to 15, which stand for the levels of a table.
TABLE_ELEMENTS = ("lut4", "mxfp4", "nvfp4")
FOUR_BIT_ELEMENTS = ("int4", *TABLE_ELEMENTS)
FP4_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}
FP8_BLOCK = 128

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()


def levels_of(element: ElementType, table: Table | None) -> NDArray[np.float32]:
    """What each code stands for."""
    return np.array(table, np.float32) if element == "lut4" else _E2M1


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [rows, columns] that maps `columns` inputs to `rows` outputs.

    y[r] = sum over c of (values[r, c] - zero_points[r, g]) * scales[r, g] * x'[c], where g is
    c // group_size and x'[c] = x[permutation[c]] * pre_quant_scale[c]. A scale for each row also
    carries the differing scales of a fused matrix's slices.

    Where values are codes, their levels count, and y[r] is also multiplied by row_scales[r]. The
    scales of mxfp4 are powers of two, and those of nvfp4 are E4M3 numbers. Block FP8 is float8_e4m3
    in groups of 128 columns, or of 64 or 32 where a block is cut; each row has its blocks' scales.
    """

    element: ElementType
    values: NDArray[Any]  # [rows, columns] of the element type; int4 is int8 in [-8, 7]
    scales: NDArray[np.float32] | None = None  # [rows, groups]
    zero_points: NDArray[np.int8] | None = None  # [rows, groups]
    permutation: NDArray[np.int32] | None = None  # [columns]: act-order
    pre_quant_scale: NDArray[np.float32] | None = None  # [columns]
    activations: ActivationFormat = "unquantized"
    activation_scale: float | None = None  # for the static formats; optional for float4_blocks
    table: Table | None = None  # of lut4
    row_scales: NDArray[np.float32] | None = None  # [rows], of nvfp4: its global scales

    @property
    def rows(self) -> int:
        return int(self.values.shape[0])

    @property
    def columns(self) -> int:
        return int(self.values.shape[1])

    @property
    def group_size(self) -> int:
        return self.columns if self.scales is None else self.columns // int(self.scales.shape[1])

    @property
    def levels(self) -> NDArray[np.float32]:
        return levels_of(self.element, self.table)

    def scale_bytes(self) -> NDArray[np.uint8]:
        """[rows, groups]: the scales of mxfp4 as E8M0, or those of nvfp4 as E4M3."""
        assert self.scales is not None
        if self.element == "mxfp4":
            return (self.scales.view(np.uint32) >> 23).astype(np.uint8)
        return self.scales.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)

    def with_activations(self, activations: ActivationFormat) -> "QuantizedWeight":
        scale = self.activation_scale if activations == self.activations else None
        return dataclasses.replace(self, activations=activations, activation_scale=scale)

    def with_rows(self, rows: slice | NDArray[np.intp]) -> "QuantizedWeight":
        return dataclasses.replace(
            self,
            values=self.values[rows],
            scales=None if self.scales is None else self.scales[rows],
            zero_points=None if self.zero_points is None else self.zero_points[rows],
            row_scales=None if self.row_scales is None else self.row_scales[rows],
        )

    def dequantize(self) -> NDArray[np.float32]:
        """The plain matrix that has the same effect on the original inputs."""
        is_coded = self.element in TABLE_ELEMENTS
        numbers = self.levels.take(self.values) if is_coded else self.values.astype(np.float32)
        groups = numbers.reshape(self.rows, -1, self.group_size)
        if self.zero_points is not None:
            groups -= self.zero_points[..., None]
        if self.scales is not None:
            groups *= self.scales[..., None]
        matrix = groups.reshape(self.rows, self.columns)
        if self.row_scales is not None:
            matrix *= self.row_scales[:, None]
        if self.pre_quant_scale is not None:
            matrix *= self.pre_quant_scale
        if self.permutation is not None:
            matrix = matrix[:, np.argsort(self.permutation)]
        return matrix


@dataclass(frozen=True)
class PackedWeight:
    """A weight's arrays as one target's kernels read them."""

    layout: str  # ends in a version, which changes whenever the bytes do
    data: NDArray[Any]
    scales: NDArray[Any] | None = None
    zero_points: NDArray[Any] | None = None
    row_scales: NDArray[np.float32] | None = None  # [rows], where `scales` are those of groups
