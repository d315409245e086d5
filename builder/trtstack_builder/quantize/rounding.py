"""Symmetric rounding of a few rows of weights, each to its nearest code."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.graph.parameter import Floats
from trtstack_builder.quantize.formats import MIXED_COLUMNS, NUMPY_TYPES, MatrixFormat
from trtstack_builder.quantize.table_rounding import nearest_levels, search_scales
from trtstack_builder.quantize.weight import TABLE_ELEMENTS

_RANGES = {"int4": (-8, 7), "int8": (-127, 127), "float8_e4m3": (-448, 448)}

# The codes to which the int4 search tries mapping a group's extreme weight. Those beyond -8 clip
# it, for finer steps among the others. A wider range lowers the squared error, but raises the KL.
_INT4_EXTREMES = np.linspace(-8.5, -7, 7, dtype=np.float32)


def round_rows(
    rows: Floats, fmt: MatrixFormat, column_costs: Floats | None = None
) -> tuple[NDArray[Any], Floats | None]:
    """Returns values [rows, columns] and, for the scaled formats, scales [rows, groups]."""
    if not fmt.is_scaled:
        return rows.astype(NUMPY_TYPES[fmt.element]), None
    if fmt.activations == "int8_mixed":
        rows = _unmixing(rows)
    scales = choose_scales(rows, fmt, column_costs)
    groups = rows.reshape(*scales.shape, -1)
    return nearest_codes(divide(groups, scales[..., None]), fmt).reshape(rows.shape), scales


def _unmixing(rows: Floats) -> Floats:
    """The weights that give the same products with inputs that the CPU has mixed."""
    pair = np.array([[0.5, 0.5], [0.5, -0.5]], np.float32)
    inverse = np.kron(np.kron(pair, pair), pair)
    runs = rows.reshape(-1, len(inverse), MIXED_COLUMNS // len(inverse))
    mixed: Floats = inverse @ runs
    return mixed.reshape(rows.shape)


def choose_scales(rows: Floats, fmt: MatrixFormat, column_costs: Floats | None) -> Floats:
    """[rows, groups], exact in their stored type. `column_costs` weigh each column's errors."""
    if fmt.element in TABLE_ELEMENTS:
        return search_scales(rows, fmt, column_costs)
    groups = rows.reshape(-1, fmt.group_size or rows.shape[1])
    if fmt.element == "int4":
        ideal = _search_int4_scales(groups, fmt.positive_scales, column_costs)
    else:
        ideal = np.abs(groups).max(axis=1) / np.float32(_RANGES[fmt.element][1])
    with np.errstate(over="ignore"):
        return ideal.astype(NUMPY_TYPES[fmt.scale_dtype]).astype(np.float32).reshape(len(rows), -1)


def nearest_codes(quotients: Floats, fmt: MatrixFormat) -> NDArray[Any]:
    if fmt.element in TABLE_ELEMENTS:
        return nearest_levels(quotients, fmt)
    codes = quotients.clip(*_RANGES[fmt.element])
    if fmt.element == "float8_e4m3":
        return codes.astype(NUMPY_TYPES[fmt.element])
    return np.asarray(np.rint(codes), np.int8)


def _search_int4_scales(groups: Floats, positive: bool, column_costs: Floats | None) -> Floats:
    """Each group's scale of least weighted squared error, among a few ways of assigning the codes.

    The extreme weight goes to the negative side, which has one code more, so a scale may be
    negative. Errors in large weights count for more: plain least squares clips them too readily.
    For codes q the best scale is <w, q> / <q, q>, and it removes <w, q>^2 / <q, q> of the error.
    """
    weights = np.ascontiguousarray(groups.T)  # [group size, groups]: long vectors for NumPy
    highest, lowest = weights.max(axis=0), weights.min(axis=0)
    extreme = np.where(highest > -lowest, highest, lowest)
    if positive:
        extreme = -np.abs(extreme)
    weights = divide(weights, extreme)
    squares = np.square(weights)
    importance = np.sqrt(squares + squares.mean(axis=0))
    if column_costs is not None:
        costs = column_costs.reshape(-1, len(weights)).T  # [group size, a row's groups]
        importance *= np.tile(costs, len(groups) // costs.shape[1])
    codes, weighted_codes = np.empty_like(weights), np.empty_like(weights)
    best_scale, best_gain = np.zeros_like(extreme), np.zeros_like(extreme)
    for code in _INT4_EXTREMES:
        np.multiply(weights, code, out=codes)
        np.clip(np.rint(codes, out=codes), -8, 7, out=codes)
        np.multiply(codes, importance, out=weighted_codes)
        agreement = np.einsum("ij,ij->j", weights, weighted_codes)
        scale = divide(agreement, np.einsum("ij,ij->j", codes, weighted_codes))
        gain = scale * agreement
        best_scale = np.where(gain > best_gain, scale, best_scale)
        best_gain = np.maximum(gain, best_gain)
    return np.asarray(best_scale * extreme, dtype=np.float32)


def divide(dividends: Floats, divisors: Floats) -> Floats:
    """A divisor is zero only where its dividends are zero, or too small to matter."""
    return np.asarray(dividends / np.where(divisors == 0, np.float32(1), divisors), np.float32)
