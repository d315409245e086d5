"""The graph's initializers, which are read a few rows at a time and only when they are packed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder.quantize.merging import JoinRows, merge_weights
from trtstack_builder.quantize.weight import QuantizedWeight

Floats = NDArray[np.float32]
RowReader = Callable[[int, int], Floats]  # (start, stop) -> those rows


@dataclass(frozen=True)
class Origin:
    """A matrix is some rows of the checkpoint's, times a factor for each row and column."""

    tensors: tuple[tuple[str, int], ...]  # with their numbers of rows
    rows: NDArray[np.intp]  # among all of theirs, counted one tensor after another
    row_factors: Floats | None = None
    column_factors: Floats | None = None

    def with_rows(self, rows: slice | NDArray[np.intp]) -> "Origin":
        factors = None if self.row_factors is None else self.row_factors[rows]
        return replace(self, rows=self.rows[rows], row_factors=factors)

    def times(self, rows: Floats | None, columns: Floats | None) -> "Origin":
        def product(old: Floats | None, new: Floats | None) -> Floats | None:
            return new if old is None else old if new is None else old * new

        return Origin(
            self.tensors,
            self.rows,
            product(self.row_factors, rows),
            product(self.column_factors, columns),
        )


class Parameter(ir.LazyTensor):
    """A lazy float32 vector, or matrix [outputs, inputs]. Any thread may read it."""

    def __init__(self, name: str, dims: Sequence[int], read_rows: RowReader) -> None:
        super().__init__(
            lambda: ir.Tensor(read_rows(0, dims[0])), ir.DataType.FLOAT, ir.Shape(dims), name=name
        )
        self.dims = tuple(dims)
        self.read_rows = read_rows
        self.sources: tuple[str, ...] = (name,)  # the checkpoint's tensors whose rows it holds
        # Set, before any pass, on a matrix that is already quantized. `read_rows` decodes it.
        self.prequantized: Callable[[], QuantizedWeight] | None = None
        # For adapters. One that is not the checkpoint's own has another, or None.
        self.origin: Callable[[], Origin | None] = lambda: Origin(
            ((name, dims[0]),), np.arange(dims[0])
        )

    @property
    def rows(self) -> int:
        return self.dims[0]

    @property
    def columns(self) -> int:
        return self.dims[-1]

    def chunks(self, rows: int) -> Iterator[Floats]:
        for start in range(0, self.rows, rows):
            yield self.read_rows(start, min(start + rows, self.rows))


def from_array(name: str, array: Floats) -> Parameter:
    return Parameter(name, array.shape, lambda start, stop: array[start:stop])


def constant(name: str, width: int, number: float) -> Parameter:
    """It has no sources, so it can be read before the checkpoint is open."""
    vector = from_array(name, np.full(width, number, np.float32))
    vector.sources = ()
    return vector


def reshaped(parameter: Parameter, width: int) -> Parameter:
    """Its numbers as a vector, repeated until they fill it."""

    def read_rows(start: int, stop: int) -> Floats:
        return np.resize(parameter.read_rows(0, parameter.rows), width)[start:stop]

    return Parameter(str(parameter.name), (width,), read_rows)


def shifted(parameter: Parameter, offset: float) -> Parameter:
    def read_rows(start: int, stop: int) -> Floats:
        return parameter.read_rows(start, stop) + np.float32(offset)

    return Parameter(str(parameter.name), parameter.dims, read_rows) if offset else parameter


def scaled(parameter: Parameter, factor: float | Parameter) -> Parameter:
    def read_rows(start: int, stop: int) -> Floats:
        by = factor.read_rows(start, stop) if isinstance(factor, Parameter) else np.float32(factor)
        return parameter.read_rows(start, stop) * by

    return Parameter(f"{parameter.name}.scaled", parameter.dims, read_rows)


def row_range(name: str, whole: Parameter, first: int, count: int) -> Parameter:
    def read_rows(start: int, stop: int) -> Floats:
        return whole.read_rows(first + start, first + stop)

    part = Parameter(name, (count, *whole.dims[1:]), read_rows)
    return _as_rows_of(part, whole, slice(first, first + count))


def reordered(whole: Parameter, order: NDArray[np.intp]) -> Parameter:
    """Each run of `len(order)` rows is in that order."""
    size = len(order)
    rows = (np.arange(0, whole.rows, size)[:, None] + order).ravel()

    def read_rows(start: int, stop: int) -> Floats:
        first = start - start % size
        return whole.read_rows(first, stop + -stop % size)[rows[start:stop] - first]

    return _as_rows_of(Parameter(str(whole.name), whole.dims, read_rows), whole, rows)


def picked(name: str, whole: Parameter, rows: NDArray[np.intp]) -> Parameter:
    """Those rows, in that order."""

    def read_rows(start: int, stop: int) -> Floats:
        wanted = rows[start:stop]
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        return np.concatenate([whole.read_rows(int(run[0]), int(run[-1]) + 1) for run in runs])

    return _as_rows_of(Parameter(name, (len(rows), *whole.dims[1:]), read_rows), whole, rows)


def _as_rows_of(part: Parameter, whole: Parameter, rows: slice | NDArray[np.intp]) -> Parameter:
    part.sources = whole.sources
    part.origin = lambda: (origin := whole.origin()) and origin.with_rows(rows)
    if (read := whole.prequantized) is not None:
        part.prequantized = lambda: read().with_rows(rows)
    return part


def concatenated(name: str, parts: Sequence[Parameter]) -> Parameter:
    """All rows of the first part, then all of the second, and so on."""

    def read_rows(start: int, stop: int) -> Floats:
        pieces = []
        for part in parts:
            if start < part.rows and stop > 0:
                pieces.append(part.read_rows(max(start, 0), min(stop, part.rows)))
            start, stop = start - part.rows, stop - part.rows
        return np.concatenate(pieces)

    return _merged(name, parts, read_rows, np.concatenate)


def interleaved(name: str, parts: Sequence[Parameter]) -> Parameter:
    """Row 0 of each part, then row 1 of each, and so on. The parts have one shape."""
    count = len(parts)

    def read_rows(start: int, stop: int) -> Floats:
        first, last = start // count, -(-stop // count)
        woven = _interleave([part.read_rows(first, last) for part in parts])
        return woven[start - first * count : stop - first * count]

    return _merged(name, parts, read_rows, _interleave)


def _interleave(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])


def _merged(name: str, parts: Sequence[Parameter], read: RowReader, join: JoinRows) -> Parameter:
    merged = Parameter(name, (sum(part.rows for part in parts), *parts[0].dims[1:]), read)
    merged.sources = tuple(dict.fromkeys(source for part in parts for source in part.sources))
    merged.origin = lambda: _joined([part.origin() for part in parts], join)
    readers = [(str(part.name), part.prequantized) for part in parts if part.prequantized]
    if len(readers) == len(parts):
        merged.prequantized = lambda: merge_weights([(n, get()) for n, get in readers], join)
    return merged


def _joined(origins: Sequence[Origin | None], join: JoinRows) -> Origin | None:
    """Matrices are fused before any factors are folded in."""
    tensors: tuple[tuple[str, int], ...] = ()
    rows = []
    for origin in origins:
        if origin is None:
            return None
        assert origin.row_factors is None and origin.column_factors is None
        rows.append(origin.rows + sum(count for _, count in tensors))
        tensors += origin.tensors
    return Origin(tensors, join(rows))
