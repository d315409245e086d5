"""Lays out sequences' outputs as the tensors of one response."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack.triton.link import Message
from trtstack.triton.tensors import Tensor

_DTYPES = {"INT32": np.int32, "INT64": np.int64, "FP32": np.float32}
_OF_THE_PROMPT = {"context_logits", "num_input_tokens", "batch_index"}


def to_arrays(
    sequences: Sequence[Message], outputs: Collection[Tensor], pad_id: int
) -> dict[str, NDArray[Any]]:
    """Each sequence maps output names to its own values. They stack as [batch, sequence, ...].

    An output is left out unless every sequence has it.
    """
    rows: dict[int, list[Message]] = {}
    for sequence in sorted(sequences, key=lambda s: (s["batch_index"], s["sequence_index"])):
        rows.setdefault(sequence["batch_index"], []).append(sequence)
    return {
        output.name: _stack(output, list(rows.values()), pad_id)
        for output in outputs
        if all(output.name in sequence for sequence in sequences)
    }


def _stack(output: Tensor, rows: list[list[Message]], pad_id: int) -> NDArray[Any]:
    name = output.name
    if output.dtype == "STRING":  # flat, as TensorRT-LLM's is, whatever its config says
        return np.array([sequence[name] for row in rows for sequence in row], object)
    if name in _OF_THE_PROMPT:
        rows = [row[:1] for row in rows]
    values = [
        [np.asarray(sequence[name], _DTYPES[output.dtype]) for sequence in row] for row in rows
    ]
    if len(values) == len(values[0]) == 1:
        stacked = values[0][0][None, None]
    else:
        stacked = _padded(values, pad_id if name == "output_ids" else 0)
    return stacked[:, 0] if name == "context_logits" else stacked


def _padded(values: list[list[NDArray[Any]]], padding: int) -> NDArray[Any]:
    shapes = [value.shape for row in values for value in row]
    shape = (len(values), max(map(len, values)), *map(max, zip(*shapes, strict=True)))
    padded = np.full(shape, padding, values[0][0].dtype)
    for i, row in enumerate(values):
        for j, value in enumerate(row):
            padded[i, j, ...][tuple(map(slice, value.shape))] = value
    return padded
