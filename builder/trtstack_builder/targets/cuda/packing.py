"""Packs weights as the CUDA kernels read them. docs/internals/layouts.md describes how."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.quantize.formats import NUMPY_TYPES
from trtstack_builder.quantize.weight import PackedWeight, QuantizedWeight

ROWS_16BIT = "cuda_rows_16bit_v1"
ROWS_8BIT = "cuda_rows_8bit_v1"
FRAGMENTS_INT4 = "cuda_fragments_int4_v1"

ROW_MULTIPLE = 16  # a tensor-core fragment; a 16-bit table that is only looked up is exempt
COLUMN_MULTIPLE = 32
GROUP_SIZES = (32, 64, 128)

_TILE_COLUMNS = 64
_ZERO_POINT_LIMIT = 120  # bfloat16 holds 136 + a zero point exactly up to here


def pack_weight(weight: QuantizedWeight, dtype: str) -> PackedWeight:
    """Packs `weight` for an engine whose activations are `dtype`."""
    if dtype not in ("float16", "bfloat16"):
        raise ValueError(f"the cuda target computes in float16 or bfloat16, not {dtype}")
    _require_multiple(weight.columns, COLUMN_MULTIPLE, "inputs")
    if weight.element == dtype:
        return _pack_16bit(weight, dtype)
    if weight.element not in ("int4", "int8", "float8_e4m3"):
        raise ValueError(f"a {dtype} engine for the cuda target cannot hold {weight.element}")
    _require_multiple(weight.rows, ROW_MULTIPLE, "outputs")
    return _pack_int4(weight, dtype) if weight.element == "int4" else _pack_8bit(weight)


def _require_multiple(count: int, multiple: int, what: str) -> None:
    if count % multiple:
        raise ValueError(
            f"the cuda target needs a multiple of {multiple} {what}, and this weight has {count}"
        )


def _pack_16bit(weight: QuantizedWeight, dtype: str) -> PackedWeight:
    if weight.scales is not None or weight.zero_points is not None:
        raise ValueError(f"the cuda target takes {dtype} weights without scales or zero points")
    return PackedWeight(ROWS_16BIT, np.ascontiguousarray(weight.values, NUMPY_TYPES[dtype]))


def _pack_8bit(weight: QuantizedWeight) -> PackedWeight:
    if weight.scales is None or weight.scales.shape[1] != 1 or weight.zero_points is not None:
        raise ValueError(
            f"the cuda target takes {weight.element} weights with one scale for each output "
            "and no zero points"
        )
    return PackedWeight(
        ROWS_8BIT,
        np.ascontiguousarray(weight.values, NUMPY_TYPES[weight.element]),
        np.ascontiguousarray(weight.scales[:, 0], np.float32),
    )


def _pack_int4(weight: QuantizedWeight, dtype: str) -> PackedWeight:
    if weight.scales is None or not any(
        size * weight.scales.shape[1] == weight.columns for size in GROUP_SIZES
    ):
        raise ValueError(
            f"the cuda target takes int4 in groups of 32, 64 or 128, not {weight.group_size}"
        )
    _require_range(weight.values, -8, 7, "int4 values")
    with np.errstate(over="ignore"):
        scales = weight.scales.astype(NUMPY_TYPES[dtype])
    if not np.array_equal(scales.astype(np.float32), weight.scales):
        raise ValueError(f"this weight's int4 scales are not all {dtype} numbers")
    zero_points = None
    if weight.zero_points is not None:
        _require_range(weight.zero_points, -_ZERO_POINT_LIMIT, _ZERO_POINT_LIMIT, "zero points")
        zero_points = _pair_rows(weight.zero_points.astype(NUMPY_TYPES[dtype]))
    return PackedWeight(FRAGMENTS_INT4, _fragments(weight.values), _pair_rows(scales), zero_points)


def _require_range(values: NDArray[np.int8], lowest: int, highest: int, what: str) -> None:
    if values.min() < lowest or values.max() > highest:
        raise ValueError(
            f"{what} must lie in [{lowest}, {highest}], not [{values.min()}, {values.max()}]"
        )


def _pair_rows(per_group: NDArray[Any]) -> NDArray[Any]:
    """[rows, groups] -> [rows / 16, groups, 8, 2], so that rows r and r + 8 share a word."""
    rows, groups = per_group.shape
    return np.ascontiguousarray(per_group.reshape(rows // 16, 2, 8, groups).transpose(0, 3, 2, 1))


def _fragments(values: NDArray[np.int8]) -> NDArray[np.uint8]:
    """[rows, columns] -> [rows / 16, tiles, 512]: a word for each lane and step of mma.m16n8k16."""
    rows, columns = values.shape
    tiles = -(-columns // _TILE_COLUMNS)
    nibbles = np.full((rows, tiles * _TILE_COLUMNS), 8, np.uint8)
    np.add(values, 8, out=nibbles[:, :columns], casting="unsafe")
    halves = nibbles.reshape(rows // 16, 2, 8, -1)
    pairs = halves[:, 1] << 4
    pairs |= halves[:, 0]  # a byte holds rows r and r + 8 of one column
    # A lane's word holds columns c, c + 8, c + 1 and c + 9 of a step, where c = 2 * (lane % 4).
    steps = pairs.reshape(rows // 16, 8, tiles, 4, 2, 4, 2)
    by_lane = steps.transpose(0, 2, 1, 5, 3, 6, 4)  # fragment, tile, lane / 4, lane % 4, step, byte
    packed = np.empty(by_lane.shape, np.uint8)
    for odd, far in np.ndindex(2, 2):  # numpy is slow where its innermost loop is this short
        packed[..., odd, far] = by_lane[..., odd, far]
    return packed.reshape(rows // 16, tiles, 512)
