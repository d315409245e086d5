"""What a target asks of the quantizer for one matrix."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtstack_builder.quantize.weight import ActivationFormat, ElementType

# The vocabulary is the embedding and the head.
Role = Literal["linear", "expert", "router", "vocabulary", "positions"]

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "int32": np.dtype(np.int32),
    "int8": np.dtype(np.int8),
    "uint8": np.dtype(np.uint8),
}


@dataclass(frozen=True)
class MatrixFormat:
    element: ElementType
    group_size: int | None = None  # None: one scale a row, or none for 16 bits and wider
    scale_dtype: str = "float32"  # the type that holds each scale exactly
    activations: ActivationFormat = "unquantized"
    row_multiple: int = 1  # rows of zeros pad the matrix to a multiple of this
    positive_scales: bool = False  # otherwise an int4 scale may have either sign
    caveat: str | None = None  # why this is not the format that was asked for

    @property
    def is_scaled(self) -> bool:
        return self.element in ("float8_e4m3", "int8", "int4")

    def bytes_per_row(self, columns: int) -> int:
        bits = 4 if self.element == "int4" else 8 * NUMPY_TYPES[self.element].itemsize
        groups = columns // (self.group_size or columns) if self.is_scaled else 0
        return columns * bits // 8 + groups * NUMPY_TYPES[self.scale_dtype].itemsize


def narrowed(array: NDArray[Any], dtype: str, what: str) -> NDArray[Any]:
    """Raises ValueError if the array's numbers, which are `what`, do not fit the type."""
    with np.errstate(over="ignore"):
        result = array.astype(NUMPY_TYPES[dtype])
    if not np.isfinite(result).all():
        raise ValueError(f"its {what} overflow {dtype}")
    return result
