"""What the int4 layouts share: nibbles in 32-bit words, zero points and act-order."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.parameter import Floats
from trtstack_builder.quantize.weight import QuantizedWeight

Codes = NDArray[np.int8]


def words_for(count: int) -> int:
    return -(-count // 8)


def unpack(words: NDArray[Any]) -> Codes:
    """[n, m] words -> [n, 8m], lowest nibble first. A nibble holds its code plus 8."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    codes = np.empty((len(pairs), 2 * pairs.shape[1]), np.int8)
    codes[:, 0::2], codes[:, 1::2] = pairs & 0xF, pairs >> 4
    codes -= 8
    return codes


def weight_of(values: Codes, scales: Floats, zero_points: Codes | None) -> QuantizedWeight:
    """Zero points that are all zero are dropped, which keeps the symmetric kernels."""
    asymmetric = zero_points is not None and zero_points.any()
    return QuantizedWeight(
        "int4",
        np.ascontiguousarray(values),
        np.ascontiguousarray(scales),
        np.ascontiguousarray(zero_points) if asymmetric else None,
    )


def in_group_order(weight: QuantizedWeight, layer: StoredLayer, tensor: str) -> QuantizedWeight:
    """Sorts the columns by the group that `tensor` gives each, if the layer has that tensor."""
    if not layer.has(tensor):
        return weight
    groups = layer.array(tensor, ["I32", "I64"], (layer.columns,))
    in_order = np.arange(layer.columns) // weight.group_size
    if np.array_equal(groups, in_order):
        return weight
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], in_order):
        raise layer.error(tensor, f"does not give each group {weight.group_size} inputs")
    return dataclasses.replace(weight, values=weight.values.take(order, axis=1), permutation=order)
