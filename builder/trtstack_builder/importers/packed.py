"""What the packed layouts share: 4 or 8-bit codes in 32-bit words, zero points and act-order."""

import dataclasses
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.parameter import Floats
from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.quantize.weight import QuantizedWeight

Codes = NDArray[np.int8]
Bits = Literal[4, 8]


def read_bits(config: Config, name: str) -> Bits:
    if config.get(name, 4) not in (4, 8):
        raise config.error(name, "is not supported (supported: 4, 8)")
    return 8 if config.get(name) == 8 else 4


def words_for(count: int, bits: Bits) -> int:
    return -(-count * bits // 32)


def unpack(words: NDArray[Any], bits: Bits) -> Codes:
    """[n, m] words -> [n, 32m / bits], lowest bits first. A code is stored plus 2^(bits - 1)."""
    stored = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return (stored ^ 0x80).view(np.int8)
    codes = np.empty((len(stored), 2 * stored.shape[1]), np.int8)
    codes[:, 0::2], codes[:, 1::2] = stored & 0xF, stored >> 4
    codes -= 8
    return codes


def weight_of(
    values: Codes, scales: Floats, zero_points: Codes | None, bits: Bits
) -> QuantizedWeight:
    """Zero points that are all zero are dropped, which keeps the symmetric kernels."""
    asymmetric = zero_points is not None and zero_points.any()
    return QuantizedWeight(
        "int4" if bits == 4 else "int8",
        np.ascontiguousarray(values),
        np.ascontiguousarray(scales),
        np.ascontiguousarray(zero_points) if asymmetric else None,
    )


def common_zero_point(weight: QuantizedWeight) -> int | None:
    """None if they vary."""
    zeros = weight.zero_points
    return 0 if zeros is None else int(zeros.min()) if zeros.min() == zeros.max() else None


def check_symmetric(weight: QuantizedWeight, layer: StoredLayer, tensor: str) -> None:
    """Zero points that vary are taken to be meant, whatever the config says."""
    if zero := common_zero_point(weight):
        problem = f"is {zero:+} from the middle throughout, but config.json says symmetric"
        raise layer.error(tensor, problem)


def in_group_order(
    weight: QuantizedWeight, layer: StoredLayer, tensor: str, is_required: bool
) -> QuantizedWeight:
    """Sorts the columns by the group that `tensor` gives each."""
    if not (layer.has(tensor) or is_required):
        return weight
    groups = layer.array(tensor, ["I32", "I64"], (layer.columns,))
    in_order = np.arange(layer.columns) // weight.group_size
    if np.array_equal(groups, in_order):
        return weight
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], in_order):
        raise layer.error(tensor, f"does not give each group {weight.group_size} inputs")
    return dataclasses.replace(weight, values=weight.values.take(order, axis=1), permutation=order)
