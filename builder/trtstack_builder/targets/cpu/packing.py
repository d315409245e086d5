"""Packs weights as the CPU kernels read them. docs/internals/layouts.md describes how."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.quantize.weight import PackedWeight, QuantizedWeight

FLOAT_LAYOUT = "cpu_float_panels_v1"
INTEGER_LAYOUT = "cpu_integer_panels_v1"

PANEL_ROWS = 16
BLOCK_COLUMNS = 32
LANE_COLUMNS = 4  # the bytes that a dot-product instruction sums into one 32-bit lane

# Integers are stored unsigned: the value plus this.
_INTEGER_OFFSETS = {"int4": 8, "int8": 128}
_SCALE_EXPONENT = 14  # of a row's largest group scale, as float16


def pack_weight(weight: QuantizedWeight, dtype: str) -> PackedWeight:
    """Lays `weight` out for the CPU. Raises ValueError for what the kernels cannot take."""
    del dtype  # The CPU computes in float32, whatever the engine's type.
    _check_supported(weight)
    return _pack_integers(weight) if weight.element in _INTEGER_OFFSETS else _pack_floats(weight)


def factor_scales(scales: NDArray[np.float32]) -> tuple[NDArray[np.float16], NDArray[np.float32]]:
    """Rounds group scales to float16, times a power of two a row that keeps them in range."""
    _, exponents = np.frexp(np.abs(scales).max(axis=1))
    row_scales = np.ldexp(np.float32(1), np.maximum(exponents - _SCALE_EXPONENT, -126))
    return (scales / row_scales[:, None]).astype(np.float16), row_scales


def _check_supported(weight: QuantizedWeight) -> None:
    if weight.zero_points is not None and weight.element not in _INTEGER_OFFSETS:
        raise ValueError(f"a {weight.element} weight cannot have zero points")
    activations = "int8_blocks" if weight.element in _INTEGER_OFFSETS else "unquantized"
    if weight.activations != activations:
        raise ValueError(
            f"the cpu target runs {weight.element} weights on {activations} activations, "
            f"not {weight.activations}"
        )
    if weight.scales is not None and (
        weight.scales.shape[0] != weight.rows or weight.columns % weight.scales.shape[1]
    ):
        raise ValueError(
            f"scales of shape {weight.scales.shape} do not fit a weight of {weight.values.shape}"
        )


def _pack_floats(weight: QuantizedWeight) -> PackedWeight:
    if not weight.values.dtype.name.startswith(weight.element):
        raise ValueError(f"a {weight.element} weight holds {weight.values.dtype.name} values")
    if weight.group_size != weight.columns:
        raise ValueError(f"the cpu target takes at most one scale a row for {weight.element}")
    bits = weight.values.view(f"u{weight.values.itemsize}")
    data = _as_bytes(_panels(bits, weight.columns).transpose(0, 2, 1)).ravel()
    return PackedWeight(FLOAT_LAYOUT, data, None if weight.scales is None else weight.scales[:, 0])


def _pack_integers(weight: QuantizedWeight) -> PackedWeight:
    offset = _INTEGER_OFFSETS[weight.element]
    if weight.values.dtype != np.int8:
        raise ValueError(f"an {weight.element} weight holds {weight.values.dtype.name} values")
    if int(weight.values.min()) < -offset or int(weight.values.max()) >= offset:
        raise ValueError(f"{weight.element} values must lie in [{-offset}, {offset - 1}]")
    blocks = -(-weight.columns // BLOCK_COLUMNS)
    block_scales, row_scales = _split_scales(weight, blocks)

    codes = _panels(weight.values, blocks * BLOCK_COLUMNS).view(np.uint8) + np.uint8(offset)
    panels = len(codes)
    # Whole lanes move as one word: [panel, block, step, row].
    lanes = codes.view(np.uint32).reshape(panels, PANEL_ROWS, blocks, BLOCK_COLUMNS // LANE_COLUMNS)
    lanes = lanes.transpose(0, 2, 3, 1)
    if weight.element == "int4":
        lanes = lanes[:, :, 0::2] | (lanes[:, :, 1::2] << np.uint32(4))
    parts = (_panels(block_scales, blocks).transpose(0, 2, 1), lanes)
    data = np.concatenate([_as_bytes(part).reshape(panels, blocks, -1) for part in parts], axis=2)
    return PackedWeight(INTEGER_LAYOUT, data.ravel(), row_scales, _offsets(weight, block_scales))


def _offsets(weight: QuantizedWeight, block_scales: NDArray[np.float16]) -> NDArray[Any] | None:
    """What zero points add to a row for each unit of a group's inputs: [panel, group, row]."""
    if weight.zero_points is None:
        return None
    groups = weight.zero_points.shape[1]
    scales = block_scales[:, :: block_scales.shape[1] // groups].astype(np.float32)
    return np.ascontiguousarray(_panels(-scales * weight.zero_points, groups).transpose(0, 2, 1))


def _split_scales(
    weight: QuantizedWeight, blocks: int
) -> tuple[NDArray[np.float16], NDArray[np.float32] | None]:
    """A float16 scale for each block, and a float32 one for each row where those cannot do."""
    if weight.scales is None:
        raise ValueError(f"an {weight.element} weight needs scales")
    with np.errstate(over="ignore"):
        halves = weight.scales.astype(np.float16)
    if weight.group_size % BLOCK_COLUMNS == 0 and np.array_equal(halves, weight.scales):
        return np.repeat(halves, weight.group_size // BLOCK_COLUMNS, axis=1), None
    if weight.group_size == weight.columns:
        return np.ones((weight.rows, blocks), np.float16), weight.scales[:, 0]
    halves, row_scales = factor_scales(weight.scales)
    exact = np.array_equal(halves * row_scales[:, None], weight.scales)
    if weight.group_size % BLOCK_COLUMNS == 0 and exact:
        return np.repeat(halves, weight.group_size // BLOCK_COLUMNS, axis=1), row_scales
    raise ValueError(
        f"the cpu target needs one scale a row, or float16 scales for groups of a multiple of "
        f"{BLOCK_COLUMNS} columns; this weight has groups of {weight.group_size}"
    )


def _panels(matrix: NDArray[Any], columns: int) -> NDArray[Any]:
    """`matrix`, padded with zeros, as [panel, row of the panel, `columns`]."""
    padded = np.zeros((-(-len(matrix) // PANEL_ROWS) * PANEL_ROWS, columns), matrix.dtype)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded.reshape(-1, PANEL_ROWS, columns)


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).view(np.uint8)
