"""The one description of a weight matrix that quantizers, importers and targets share."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

ElementType = Literal["float32", "float16", "bfloat16", "float8_e4m3", "int8", "int4"]
ActivationFormat = Literal[
    "unquantized", "int8_blocks", "float8_rows", "float8_static", "int8_static"
]


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [rows, columns] that maps `columns` inputs to `rows` outputs.

    y[r] = sum over c of (values[r, c] - zero_points[r, g]) * scales[r, g] * x'[c], where g is
    c // group_size and x'[c] = x[permutation[c]] * pre_quant_scale[c]. A scale for each row also
    carries the differing scales of a fused matrix's slices.
    """

    element: ElementType
    values: NDArray[Any]  # [rows, columns] of the element type; int4 is int8 in [-8, 7]
    scales: NDArray[np.float32] | None = None  # [rows, groups]
    zero_points: NDArray[np.int8] | None = None  # [rows, groups]
    permutation: NDArray[np.int32] | None = None  # [columns]: act-order
    pre_quant_scale: NDArray[np.float32] | None = None  # [columns]
    activations: ActivationFormat = "unquantized"
    activation_scale: float | None = None  # for the static activation formats

    @property
    def rows(self) -> int:
        return int(self.values.shape[0])

    @property
    def columns(self) -> int:
        return int(self.values.shape[1])

    @property
    def group_size(self) -> int:
        return self.columns if self.scales is None else self.columns // int(self.scales.shape[1])

    def with_activations(self, activations: ActivationFormat) -> "QuantizedWeight":
        scale = self.activation_scale if activations == self.activations else None
        return dataclasses.replace(self, activations=activations, activation_scale=scale)

    def with_rows(self, rows: slice | NDArray[np.intp]) -> "QuantizedWeight":
        return dataclasses.replace(
            self,
            values=self.values[rows],
            scales=None if self.scales is None else self.scales[rows],
            zero_points=None if self.zero_points is None else self.zero_points[rows],
        )

    def dequantize(self) -> NDArray[np.float32]:
        """The plain matrix that has the same effect on the original inputs."""
        groups = self.values.astype(np.float32).reshape(self.rows, -1, self.group_size)
        if self.zero_points is not None:
            groups -= self.zero_points[..., None]
        if self.scales is not None:
            groups *= self.scales[..., None]
        matrix = groups.reshape(self.rows, self.columns)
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
