"""Lays out sequences' outputs as the tensors of one response."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack.triton import arrays
from trtstack.triton.inputs import Fields
from trtstack.triton.tensors import Tensor

_OF_THE_PROMPT = {"context_logits", "num_input_tokens", "batch_index"}


def stack_sequences(
    sequences: Sequence[Fields], outputs: Collection[Tensor], pad_id: int
) -> list[bytes]:
    """Each sequence maps output names to its own values. They stack as [batch, sequence, ...].

    An output is left out unless every sequence has it.
    """
    rows: dict[int, list[Fields]] = {}
    for sequence in sorted(sequences, key=lambda s: (s["batch_index"], s["sequence_index"])):
        rows.setdefault(sequence["batch_index"], []).append(sequence)
    names, parts = set(sequences[0]).intersection(*sequences[1:]), []
    for output in outputs:
        if output.name in names:
            parts += tensor_parts(output, _stack(output, list(rows.values()), pad_id))
    return parts


def tensor_parts(output: Tensor, array: NDArray[Any]) -> list[bytes]:
    dtype = b"BYTES" if output.dtype == "STRING" else output.dtype.encode()
    return [output.name.encode(), dtype, arrays.pack_shape(array.shape), arrays.pack(array)]


def padded(values: Sequence[Sequence[NDArray[Any]]], padding: int) -> NDArray[Any]:
    """[row, sequence, ...], as long on each axis as the longest."""
    shapes = [value.shape for row in values for value in row]
    shape = (len(values), max(map(len, values)), *map(max, zip(*shapes, strict=True)))
    array = np.full(shape, padding, values[0][0].dtype)
    for i, row in enumerate(values):
        for j, value in enumerate(row):
            array[i, j, ...][tuple(map(slice, value.shape))] = value
    return array


def _stack(output: Tensor, rows: list[list[Fields]], pad_id: int) -> NDArray[Any]:
    name, dtype = output.name, arrays.DTYPES[output.dtype]
    if output.dtype == "STRING" or not output.batched:  # text is flat, as TensorRT-LLM's is
        return np.array([sequence[name] for row in rows for sequence in row], dtype)
    if name in _OF_THE_PROMPT:
        rows = [row[:1] for row in rows]
    if len(rows) == len(rows[0]) == 1:
        stacked = np.asarray(rows[0][0][name], dtype)[None, None]
    else:
        values = [[np.asarray(sequence[name], dtype) for sequence in row] for row in rows]
        stacked = padded(values, pad_id if name == "output_ids" else 0)
    return stacked[:, 0] if name == "context_logits" else stacked
