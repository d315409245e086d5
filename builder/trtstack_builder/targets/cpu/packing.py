"""Packs weights as the CPU kernels read them. docs/internals/layouts.md describes how."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.quantize.weight import (
    FP4_GROUP_SIZES,
    TABLE_ELEMENTS,
    PackedWeight,
    QuantizedWeight,
)

FLOAT_LAYOUT = "cpu_float_panels_v1"
GROUPED_FLOAT_LAYOUT = "cpu_float_groups_v1"
PAIRED_LAYOUT = "cpu_bfloat16_pairs_v1"
INTEGER_LAYOUT = "cpu_integer_panels_v1"

PANEL_ROWS = 16
BLOCK_COLUMNS = 32
LANE_COLUMNS = 4  # the bytes that a dot-product instruction sums into one 32-bit lane

# Integers are stored unsigned: the value plus this.
_INTEGER_OFFSETS = {"int4": 8, "int8": 128}
# What comes in blocks, and meets int8 activations.
BLOCK_ELEMENTS = (*_INTEGER_OFFSETS, *TABLE_ELEMENTS)
_SCALE_EXPONENT = 14  # of a row's largest group scale, as float16


def pack_weight(weight: QuantizedWeight, dtype: str) -> PackedWeight:
    """Lays `weight` out for the CPU. Raises ValueError for what the kernels cannot take."""
    del dtype  # The CPU computes in float32, whatever the engine's type.
    _check_supported(weight)
    return _pack_integers(weight) if weight.element in BLOCK_ELEMENTS else _pack_floats(weight)


def pack_pairs(weight: QuantizedWeight) -> PackedWeight:
    """A bfloat16 weight of whole blocks, whose inputs a processor may round to bfloat16 too."""
    pairs = _panels(weight.values.view(np.uint16), weight.columns).view(np.uint32)
    return PackedWeight(PAIRED_LAYOUT, _as_bytes(pairs.transpose(0, 2, 1)).ravel())


def factor_scales(scales: NDArray[np.float32]) -> tuple[NDArray[np.float16], NDArray[np.float32]]:
    """Rounds group scales to float16, times a power of two a row that keeps them in range."""
    _, exponents = np.frexp(np.abs(scales).max(axis=1))
    row_scales = np.ldexp(np.float32(1), np.maximum(exponents - _SCALE_EXPONENT, -126))
    return (scales / row_scales[:, None]).astype(np.float16), row_scales


def _check_supported(weight: QuantizedWeight) -> None:
    if weight.zero_points is not None and weight.element not in _INTEGER_OFFSETS:
        raise ValueError(f"a {weight.element} weight cannot have zero points")
    activations = "int8_blocks" if weight.element in BLOCK_ELEMENTS else "unquantized"
    if weight.activations not in (activations, "int8_mixed"):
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
    bits = weight.values.view(f"u{weight.values.itemsize}")
    panels = _panels(bits, weight.columns).transpose(0, 2, 1)
    if weight.scales is None or weight.group_size == weight.columns:
        scales = None if weight.scales is None else weight.scales[:, 0]
        return PackedWeight(FLOAT_LAYOUT, _as_bytes(panels).ravel(), scales)
    if weight.element != "float8_e4m3" or weight.group_size % BLOCK_COLUMNS:
        raise ValueError(
            f"the cpu target takes at most one scale a row for {weight.element}, "
            f"or groups of a multiple of {BLOCK_COLUMNS} columns for float8_e4m3"
        )
    groups = weight.scales.shape[1]
    return PackedWeight(GROUPED_FLOAT_LAYOUT, _after_scales(weight.scales, groups, groups, panels))


def _pack_integers(weight: QuantizedWeight) -> PackedWeight:
    blocks = -(-weight.columns // BLOCK_COLUMNS)
    codes = _codes(weight, blocks * BLOCK_COLUMNS)
    # Whole lanes move as one word: [panel, block, step, row].
    steps = BLOCK_COLUMNS // LANE_COLUMNS
    lanes = codes.view(np.uint32).reshape(-1, PANEL_ROWS, blocks, steps).transpose(0, 2, 3, 1)
    if weight.element != "int8":
        lanes = lanes[:, :, 0::2] | (lanes[:, :, 1::2] << np.uint32(4))
    if weight.scales is None:
        raise ValueError(f"an {weight.element} weight needs scales")
    if weight.element in FP4_GROUP_SIZES:
        groups = blocks * BLOCK_COLUMNS // FP4_GROUP_SIZES[weight.element]
        data = _after_scales(weight.scale_bytes(), groups, blocks, lanes)
        return PackedWeight(INTEGER_LAYOUT, data, row_scales=weight.row_scales)
    block_scales, row_scales = _split_scales(weight, weight.scales, blocks)
    data = _after_scales(block_scales, blocks, blocks, lanes)
    return PackedWeight(INTEGER_LAYOUT, data, row_scales, _offsets(weight, block_scales))


def _codes(weight: QuantizedWeight, columns: int) -> NDArray[np.uint8]:
    """Unsigned, as [panel, row of the panel, `columns`]."""
    is_coded = weight.element in TABLE_ELEMENTS
    offset = _INTEGER_OFFSETS.get(weight.element, 0)
    last = 15 if is_coded else offset - 1
    if weight.values.dtype != (np.uint8 if is_coded else np.int8):
        raise ValueError(f"an {weight.element} weight holds {weight.values.dtype.name} values")
    if int(weight.values.min()) < -offset or int(weight.values.max()) > last:
        raise ValueError(f"{weight.element} values must lie in [{-offset}, {last}]")
    return _panels(weight.values, columns).view(np.uint8) + np.uint8(offset)


def _after_scales(
    scales: NDArray[Any], groups: int, pieces: int, panels: NDArray[Any]
) -> NDArray[np.uint8]:
    """Cuts each panel into `pieces`, and leads each with its share of the `groups` scales."""
    parts = (_panels(scales, groups).transpose(0, 2, 1), panels)
    cut = [_as_bytes(part).reshape(len(panels), pieces, -1) for part in parts]
    return np.concatenate(cut, axis=2).ravel()


def _offsets(weight: QuantizedWeight, block_scales: NDArray[np.float16]) -> NDArray[Any] | None:
    """What zero points add to a row for each unit of a group's inputs: [panel, group, row]."""
    if weight.zero_points is None:
        return None
    groups = weight.zero_points.shape[1]
    scales = block_scales[:, :: block_scales.shape[1] // groups].astype(np.float32)
    return np.ascontiguousarray(_panels(-scales * weight.zero_points, groups).transpose(0, 2, 1))


def _split_scales(
    weight: QuantizedWeight, scales: NDArray[np.float32], blocks: int
) -> tuple[NDArray[np.float16], NDArray[np.float32] | None]:
    """A float16 scale for each block, and a float32 one for each row where those cannot do."""
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    is_exact = np.array_equal(halves, scales) and weight.activations != "int8_mixed"
    if weight.group_size % BLOCK_COLUMNS == 0 and is_exact:
        return np.repeat(halves, weight.group_size // BLOCK_COLUMNS, axis=1), None
    if weight.group_size == weight.columns:
        return np.ones((weight.rows, blocks), np.float16), scales[:, 0]
    halves, row_scales = factor_scales(scales)
    exact = np.array_equal(halves * row_scales[:, None], scales)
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
