"""Joins matrices that read the same input and are already quantized, keeping every code."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.errors import BuildError, listing
from trtstack_builder.quantize.weight import QuantizedWeight

JoinRows = Callable[[Sequence[NDArray[Any]]], NDArray[Any]]

_SHARED_FIELDS = ("element", "group_size", "activations", "permutation", "pre_quant_scale")


def merge_weights(parts: Mapping[str, QuantizedWeight], join: JoinRows) -> QuantizedWeight:
    """Each row keeps its scales. Of static activation scales, the largest serves all parts."""
    weights = list(parts.values())
    first = weights[0]
    for field in _SHARED_FIELDS:
        if not all(np.array_equal(getattr(w, field), getattr(first, field)) for w in weights):
            raise BuildError(
                f"{listing(list(parts))} run as one product, so they cannot differ in {field}"
            )
    scales = [w.scales for w in weights if w.scales is not None]
    zero_points = None
    if any(w.zero_points is not None for w in weights):
        zero_points = join([_zero_points_of(w) for w in weights])
    activation_scales = [w.activation_scale for w in weights if w.activation_scale is not None]
    return dataclasses.replace(
        first,
        values=join([w.values for w in weights]),
        scales=join(scales) if scales else None,
        zero_points=zero_points,
        activation_scale=max(activation_scales, default=None),
    )


def _zero_points_of(weight: QuantizedWeight) -> NDArray[np.int8]:
    if weight.zero_points is not None:
        return weight.zero_points
    return np.zeros((weight.rows, weight.columns // weight.group_size), np.int8)
