"""Whole tensors of any type, FP8 included, which safetensors' own NumPy reader lacks."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_NUMPY_TYPES: dict[str, Any] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class RawTensor:
    path: Path
    offset: int
    dtype: str  # safetensors' name for it
    shape: tuple[int, ...]

    def read(self) -> NDArray[Any]:
        dtype = np.dtype(_NUMPY_TYPES[self.dtype])
        size = math.prod(self.shape) * dtype.itemsize
        data = np.fromfile(self.path, np.uint8, size, offset=self.offset)
        return np.ndarray(self.shape, dtype, data)


def raw_tensors(path: Path) -> dict[str, RawTensor]:
    """The file must have passed safe_open, which checks its header."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
    start = _LENGTH_BYTES + length
    return {
        name: RawTensor(
            path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"])
        )
        for name, entry in header.items()
        if name != "__metadata__"
    }
