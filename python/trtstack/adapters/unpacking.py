"""Reads a packed weight back as plain numbers. docs/internals/layouts.md describes each layout."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtstack_machine.peft import AdapterError, Floats

_PANEL, _BLOCK = 16, 32
_E4M3 = ml_dtypes.float8_e4m3fn
_TYPES: dict[str, Any] = {"bfloat16": ml_dtypes.bfloat16, "float8_e4m3": _E4M3}
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()


def unpack_rows(
    weight: dict[str, Any], read: Callable[[int, int], bytes], first: int, end: int
) -> Floats:
    """Rows of the plain matrix that has the effect of a plan's `weight`. read(offset, size)."""
    if (unpack := _LAYOUTS.get(weight["layout"])) is None:
        raise AdapterError(f"DoRA and saved embeddings are not supported over {weight['layout']}")
    panels = _Panels(weight, read, first - first % _PANEL, end + -end % _PANEL)
    matrix = unpack(panels)[first - panels.first : end - panels.first, : weight["columns"]]
    if "pre_quant_scale" in weight:
        matrix = matrix * panels.whole("pre_quant_scale")
    if "permutation" in weight:
        matrix = matrix[:, np.argsort(panels.whole("permutation"))]
    return np.asarray(matrix, np.float32)


class _Panels:
    """Whole panels of 16 rows, which every layout keeps together."""

    def __init__(
        self, weight: dict[str, Any], read: Callable[[int, int], bytes], first: int, end: int
    ) -> None:
        self.weight, self._read, self.first, self._end = weight, read, first, end
        self.count = (end - first) // _PANEL
        self.element, self.columns = weight["element"], weight["columns"]

    def whole(self, field: str) -> NDArray[Any]:
        stored = self.weight[field]
        return np.frombuffer(self._read(stored["offset"], stored["size"]), stored["dtype"])

    def array(
        self, field: str, dtype: str | None = None, *, is_padded: bool = True
    ) -> NDArray[Any]:
        """[panel, ...]. One that is not padded has a part for each row, and gains zeros."""
        stored, rows = self.weight[field], self.weight["rows"]
        rows += -rows % _PANEL * is_padded
        first, end = (min(at, rows) * stored["size"] // rows for at in (self.first, self._end))
        data = self._read(stored["offset"] + first, end - first)
        data = data.ljust(self.count * _PANEL * stored["size"] // rows, b"\0")
        dtype = dtype or stored["dtype"]
        return np.frombuffer(data, _TYPES.get(dtype, dtype)).reshape(self.count, -1)

    def scaled_by_row(self, matrix: NDArray[Any], *fields: str) -> NDArray[Any]:
        for field in self.weight.keys() & fields:
            matrix = matrix * self.array(field, is_padded=False).reshape(-1, 1)
        return matrix

    def levels(self, codes: NDArray[Any]) -> Floats:
        if self.element in ("int4", "int8"):
            return codes.astype(np.float32) - np.float32(8 if self.element == "int4" else 128)
        return (np.float32(self.weight["table"]) if self.element == "lut4" else _E2M1).take(codes)


def _rows_of(columns: NDArray[Any], lane: int = 1) -> NDArray[Any]:
    """[panel, ...], whose last axes are [row of the panel, lane] -> [rows, columns]"""
    by_row = columns.reshape(len(columns), -1, _PANEL, lane).transpose(0, 2, 1, 3)
    return by_row.reshape(len(columns) * _PANEL, -1)


def _floats(array: NDArray[Any]) -> Floats:
    return array.astype(np.float32)


def _cpu_floats(panels: _Panels, lane: int = 1) -> NDArray[Any]:
    return panels.scaled_by_row(
        _floats(_rows_of(panels.array("data", panels.element), lane)), "scales"
    )


def _cpu_float_groups(panels: _Panels) -> NDArray[Any]:
    size = panels.weight["group_size"]
    groups = panels.array("data").reshape(panels.count, -1, _PANEL * (4 + size))
    scales = _rows_of(groups[..., : 4 * _PANEL].view(np.float32))
    values = _floats(_rows_of(groups[..., 4 * _PANEL :]).view(_E4M3))
    values *= scales.repeat(size, axis=1)
    return values


def _cpu_integers(panels: _Panels) -> NDArray[Any]:
    element = panels.element
    blocks = panels.array("data").reshape(panels.count, -(-panels.columns // _BLOCK), -1)
    stored, codes = np.split(blocks, [_PANEL if element == "mxfp4" else 2 * _PANEL], axis=2)
    if element != "int8":
        lines = codes.reshape(panels.count, -1, 4 * _PANEL)
        codes = np.stack([lines & 15, lines >> 4], axis=2)
    scale_type = {"mxfp4": ml_dtypes.float8_e8m0fnu, "nvfp4": _E4M3}.get(element, np.float16)
    scales = _floats(_rows_of(stored.view(scale_type)))
    matrix = _times_groups(panels.levels(_rows_of(codes, 4)), scales)[:, : panels.columns]
    if "zero_points" in panels.weight:
        matrix += _rows_of(panels.array("zero_points")).repeat(panels.weight["group_size"], axis=1)
    return panels.scaled_by_row(matrix, "scales", "row_scales")


def _times_groups(matrix: NDArray[Any], scales: NDArray[Any]) -> NDArray[Any]:
    groups: NDArray[Any] = matrix.reshape(*scales.shape, -1) * scales[..., None]
    return groups.reshape(len(matrix), -1)


def _unpaired(paired: NDArray[Any]) -> NDArray[Any]:
    """[panel, group, 8, 2] -> [rows, groups]"""
    by_row = paired.reshape(len(paired), -1, 8, 2).transpose(0, 3, 2, 1)
    return np.ascontiguousarray(by_row.reshape(len(paired) * _PANEL, -1))


def _cuda_rows(panels: _Panels) -> NDArray[Any]:
    values = panels.array("data", panels.element, is_padded=False)
    return _floats(values).reshape(-1, panels.columns)


def _cuda_fragments(panels: _Panels) -> NDArray[Any]:
    # fragment, tile, lane / 4, lane % 4, step, odd, far
    words = panels.array("data").reshape(panels.count, -1, 8, 4, 4, 2, 2)
    pairs = words.transpose(0, 2, 1, 4, 6, 3, 5)
    codes = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(panels.count * _PANEL, -1)
    levels, size = panels.levels(codes[:, : panels.columns]), panels.weight["group_size"]
    if panels.element == "int4":
        if "zero_points" in panels.weight:
            levels -= _floats(_unpaired(panels.array("zero_points"))).repeat(size, axis=1)
        return _times_groups(levels, _floats(_unpaired(panels.array("scales"))))
    # The stored scales are too large, by powers of two that the kernels' widening takes out.
    if panels.element == "lut4":
        scales = _unpaired(panels.array("scales"))
        exponent = -24 - (109 if scales.dtype == ml_dtypes.bfloat16 else 0)
    else:
        halves = _unpaired(panels.array("scales", "uint16")).view(np.uint8).astype(np.uint16) << 7
        scales, exponent = halves.view(np.float16)[:, : panels.columns // size], -21
    exact = panels.scaled_by_row(np.ldexp(scales.astype(np.float64), exponent), "row_scales")
    return _times_groups(levels, _floats(exact))


_LAYOUTS: dict[str, Callable[[_Panels], NDArray[Any]]] = {
    "cpu_float_panels_v1": _cpu_floats,
    "cpu_bfloat16_pairs_v1": lambda panels: _cpu_floats(panels, 2),
    "cpu_float_groups_v1": _cpu_float_groups,
    "cpu_integer_panels_v1": _cpu_integers,
    "cuda_rows_16bit_v1": _cuda_rows,
    "cuda_rows_8bit_v1": lambda panels: panels.scaled_by_row(_cuda_rows(panels), "scales"),
    "cuda_rows_block_fp8_v1": lambda panels: _times_groups(
        _cuda_rows(panels), _unpaired(panels.array("scales"))
    ),
    **dict.fromkeys(
        (f"cuda_fragments_{kind}_v1" for kind in ("int4", "lut4", "fp4")), _cuda_fragments
    ),
}
