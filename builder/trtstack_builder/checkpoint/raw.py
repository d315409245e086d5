"""Where each tensor lies in a safetensors file, and reading it from there.

safetensors' own NumPy reader lacks FP8, and keeps the file mapped, so that all that it has read
stays resident.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from trtstack_builder.errors import BuildError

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

    def read(self, index: Any = ..., dtype: Any = None) -> NDArray[Any]:
        """A copy of the whole, or of a part. The file is mapped only until that is made."""
        mapped = np.memmap(self.path, _NUMPY_TYPES[self.dtype], "r", self.offset, self.shape)
        return np.array(mapped[index], dtype, order="C")

    def rows(self, first: int, shape: tuple[int, int]) -> "RawTensor":
        """The matrix that starts at row `first`, counting through all leading axes."""
        row_bytes = self.shape[-1] * np.dtype(_NUMPY_TYPES[self.dtype]).itemsize
        return RawTensor(self.path, self.offset + first * row_bytes, self.dtype, shape)

    @property
    def is_readable(self) -> bool:
        return self.dtype in _NUMPY_TYPES and 0 not in self.shape


def raw_tensors(path: Path) -> dict[str, RawTensor]:
    try:
        safe_open(path, framework="numpy")  # checks the header
    except SafetensorError as error:
        raise BuildError(
            f"{path} is damaged, truncated or a Git LFS pointer ({error}): download it again"
        ) from None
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
