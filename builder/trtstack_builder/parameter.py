"""The graph's initializers, which are read a few rows at a time and only when they are packed."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Floats = NDArray[np.float32]
RowReader = Callable[[int, int], Floats]  # (start, stop) -> those rows


class Parameter(ir.LazyTensor):
    """A lazy float32 vector, or matrix [outputs, inputs]. Any thread may read it."""

    def __init__(self, name: str, dims: Sequence[int], read_rows: RowReader) -> None:
        super().__init__(
            lambda: ir.Tensor(read_rows(0, dims[0])), ir.DataType.FLOAT, ir.Shape(dims), name=name
        )
        self.dims = tuple(dims)
        self.read_rows = read_rows

    @property
    def rows(self) -> int:
        return self.dims[0]

    @property
    def columns(self) -> int:
        return self.dims[-1]


def from_array(name: str, array: Floats) -> Parameter:
    return Parameter(name, array.shape, lambda start, stop: array[start:stop])


def concatenated(name: str, parts: Sequence[Parameter]) -> Parameter:
    """All rows of the first part, then all of the second, and so on."""

    def read_rows(start: int, stop: int) -> Floats:
        pieces = []
        for part in parts:
            if start < part.rows and stop > 0:
                pieces.append(part.read_rows(max(start, 0), min(stop, part.rows)))
            start, stop = start - part.rows, stop - part.rows
        return np.concatenate(pieces)

    return Parameter(name, (sum(part.rows for part in parts), *parts[0].dims[1:]), read_rows)


def interleaved(name: str, parts: Sequence[Parameter]) -> Parameter:
    """Row 0 of each part, then row 1 of each, and so on. The parts have one shape."""
    count, (rows, *rest) = len(parts), parts[0].dims

    def read_rows(start: int, stop: int) -> Floats:
        first, last = start // count, -(-stop // count)
        woven = np.stack([part.read_rows(first, last) for part in parts], axis=1)
        return woven.reshape(-1, *rest)[start - first * count : stop - first * count]

    return Parameter(name, (rows * count, *rest), read_rows)
