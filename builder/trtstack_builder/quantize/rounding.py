"""Symmetric rounding of a few rows of weights, with no calibration data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.parameter import Floats
from trtstack_builder.quantize.formats import NUMPY_TYPES, WeightFormat

_LARGEST = {"int8": 127, "float8_e4m3": 448}

# The codes to which the int4 search tries mapping a group's extreme weight. Those beyond -8 clip
# it, for finer steps among the others.
_INT4_EXTREMES = np.linspace(-9.25, -6.75, 11, dtype=np.float32)


def round_rows(rows: Floats, fmt: WeightFormat) -> tuple[NDArray[Any], Floats | None]:
    """Returns values [rows, columns] and, for the scaled formats, scales [rows, groups]."""
    if not fmt.is_scaled:
        return rows.astype(NUMPY_TYPES[fmt.element]), None
    groups = rows.reshape(-1, fmt.group_size or rows.shape[1])
    if fmt.element == "int4":
        ideal, low, high = _search_int4_scales(groups, fmt.positive_scales), -8, 7
    else:
        high = _LARGEST[fmt.element]
        ideal, low = np.abs(groups).max(axis=1) / np.float32(high), -high
    with np.errstate(over="ignore"):
        scales = ideal.astype(NUMPY_TYPES[fmt.scale_dtype]).astype(np.float32)
    codes = np.clip(groups / _nonzero(scales)[:, None], low, high)
    if fmt.element == "float8_e4m3":
        values = codes.astype(NUMPY_TYPES[fmt.element])
    else:
        values = np.rint(codes).astype(np.int8)
    return values.reshape(rows.shape), scales.reshape(len(rows), -1)


def _search_int4_scales(groups: Floats, positive: bool) -> Floats:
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
    weights = weights / _nonzero(extreme)
    squares = np.square(weights)
    importance = np.sqrt(squares + squares.mean(axis=0))
    codes, weighted_codes = np.empty_like(weights), np.empty_like(weights)
    best_scale, best_gain = np.zeros_like(extreme), np.zeros_like(extreme)
    for code in _INT4_EXTREMES:
        np.multiply(weights, code, out=codes)
        np.clip(np.rint(codes, out=codes), -8, 7, out=codes)
        np.multiply(codes, importance, out=weighted_codes)
        agreement = np.einsum("ij,ij->j", weights, weighted_codes)
        scale = agreement / _nonzero(np.einsum("ij,ij->j", codes, weighted_codes))
        gain = scale * agreement
        best_scale = np.where(gain > best_gain, scale, best_scale)
        best_gain = np.maximum(gain, best_gain)
    return np.asarray(best_scale * extreme, dtype=np.float32)


def _nonzero(divisors: Floats) -> Floats:
    """A divisor is zero only where its dividends are zero, or too small to matter."""
    return np.where(divisors == 0, np.float32(1), divisors)
