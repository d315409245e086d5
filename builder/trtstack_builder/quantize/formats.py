"""What a target asks of the quantizer for one matrix."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtstack_builder.quantize.weight import (
    FOUR_BIT_ELEMENTS,
    FP4_GROUP_SIZES,
    FP8_BLOCK,
    TABLE_ELEMENTS,
    ActivationFormat,
    ElementType,
    Table,
)

# The vocabulary is the embedding and the head. A grouped matrix has a block for each few heads.
Role = Literal["linear", "expert", "router", "vocabulary", "positions", "grouped"]

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "int32": np.dtype(np.int32),
    "int8": np.dtype(np.int8),
    "uint8": np.dtype(np.uint8),
}
# The --qformats that are the same on every target that has them.
BLOCK_QFORMATS = ("lut4", "mxfp4", "nvfp4", "fp8_block")
MIXED_COLUMNS = 128  # int8_mixed takes runs of so many
# Most groups' extreme weight goes to the first level, so the other side need not reach as far.
LUT4_TABLE: Table = (-64, -51, -40, -31, -24, -17, -11, -5, 0, 5, 11, 17, 24, 32, 41, 53)


@dataclass(frozen=True)
class MatrixFormat:
    element: ElementType
    group_size: int | None = None  # None: one scale a row, or none for 16 bits and wider
    scale_dtype: str = "float32"  # the type that holds each scale exactly
    activations: ActivationFormat = "unquantized"
    row_multiple: int = 1  # rows of zeros pad the matrix to a multiple of this
    positive_scales: bool = False  # otherwise an int4 scale may have either sign
    caveat: str | None = None  # why this is not the format that was asked for
    table: Table | None = None  # of lut4

    @property
    def is_scaled(self) -> bool:
        return self.element in ("float8_e4m3", "int8", *FOUR_BIT_ELEMENTS)

    @property
    def value_type(self) -> np.dtype[Any]:
        """That of a QuantizedWeight's values."""
        if self.element in TABLE_ELEMENTS:
            return NUMPY_TYPES["uint8"]
        return NUMPY_TYPES["int8" if self.element == "int4" else self.element]

    def bytes_per_row(self, columns: int) -> int:
        bits = 4 if self.element in FOUR_BIT_ELEMENTS else 8 * self.value_type.itemsize
        groups = columns // (self.group_size or columns) if self.is_scaled else 0
        return columns * bits // 8 + groups * NUMPY_TYPES[self.scale_dtype].itemsize


def block_format(qformat: str, columns: int, group_size: int | None = None) -> MatrixFormat:
    """One of BLOCK_QFORMATS, for a multiple of 32 columns. Only lut4 takes a `group_size`."""
    if qformat == "lut4":
        return MatrixFormat("lut4", group_size or 32, "float16", table=LUT4_TABLE)
    if qformat == "mxfp4":
        return MatrixFormat("mxfp4", FP4_GROUP_SIZES[qformat], "uint8")
    if qformat == "nvfp4":
        return MatrixFormat("nvfp4", FP4_GROUP_SIZES[qformat], "float8_e4m3")
    return MatrixFormat("float8_e4m3", math.gcd(columns, FP8_BLOCK))


def narrowed(array: NDArray[Any], dtype: str, what: str) -> NDArray[Any]:
    """Raises ValueError if the array's numbers, which are `what`, do not fit the type."""
    with np.errstate(over="ignore"):
        result = array.astype(NUMPY_TYPES[dtype])
    if not np.isfinite(result).all():
        raise ValueError(f"its {what} overflow {dtype}")
    return result
