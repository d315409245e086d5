"""Reads a request's frame into rows of named values, within the limits."""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from trtstack.triton import arrays
from trtstack.triton.limits import MAX_BYTES
from trtstack.triton.tensors import POOLING_MODELS, PUBLIC_MODELS, Signature, Tensor

Fields: TypeAlias = dict[str, Any]

_BYTES_OF_A_STRING = 128  # beyond its own: about as much work as that much text


@dataclass(frozen=True)
class Model:
    """A public model, as its config.pbtxt describes it."""

    interface: str
    signature: Signature
    num_outputs: int
    is_decoupled: bool
    response_per_sequence: bool
    gathers_streams: bool  # it is not decoupled, and answers a stream in one response


@dataclass(frozen=True)
class Inputs:
    model: Model
    names: frozenset[str]  # of the tensors, as the client spelt them
    rows: list[Fields]  # text is still bytes, and vectors are arrays
    size: int
    outputs: list[Tensor]  # those that the client wants


@functools.lru_cache(64)
def _model_of(parameters: bytes) -> Model:
    values = json.loads(parameters)
    models = PUBLIC_MODELS | POOLING_MODELS
    if (name := values.get("interface")) not in models:
        raise ValueError(f"the parameter `interface` is {name!r}, not in {list(models)}")
    flags = (values.get(flag) == "true" for flag in ("response_per_sequence", "gather_streams"))
    return Model(name, models[name], values["num_outputs"], values["decoupled"], *flags)


def read_inputs(parameters: bytes, outputs: bytes, tensors: Sequence[bytes], most: int) -> Inputs:
    """`tensors` holds each one's name, shape and data. A request has at `most` so many rows."""
    model, names = _model_of(parameters), [name.decode() for name in tensors[::3]]
    columns: dict[str, list[Any]] = {}
    size = 0
    for name, packed, data in zip(names, tensors[1::3], tensors[2::3], strict=True):
        if (tensor := model.signature.input_named.get(name)) is None:
            raise ValueError(f"{model.interface} has no input {name}")
        shape = arrays.unpack_shape(packed)
        if tensor.key == "text_input":
            shape = (shape[0], 1)
        elif len(shape) == len(tensor.dims):
            shape = (1, *shape)
        size += len(data) + (tensor.dtype == "STRING") * _BYTES_OF_A_STRING * math.prod(shape)
        _check_size(tensor, shape, size, most)
        if tensor.key in columns:
            raise ValueError(f"{tensor.key} is given under both its old and its new name")
        array = arrays.unpack(tensor.dtype, shape, data)
        if tensor.lacks and not np.isin(array, np.array(tensor.neutral, array.dtype)).all():
            raise ValueError(f"{name} is not supported: trtstack has no {tensor.lacks}")
        values = array[:, 0] if tensor.dims == (1,) or tensor.key == "text_input" else array
        is_vector = values.ndim > 1 and tensor.dtype != "STRING"
        columns[tensor.key] = list(values) if is_vector else values.tolist()
    wanted = set(outputs.decode().split())
    chosen = [tensor for tensor in model.signature.outputs if tensor.name in wanted]
    return Inputs(model, frozenset(names), _rows_of(columns), size, chosen)


def _check_size(tensor: Tensor, shape: Sequence[int], size: int, most_rows: int) -> None:
    if not 1 <= shape[0] <= most_rows:
        raise ValueError(f"{tensor.name} has {shape[0]} rows; a request has 1 to {most_rows}")
    if tensor.most is not None and shape[-1] > tensor.most:
        raise ValueError(f"{tensor.name} has {shape[-1]} entries; the limit is {tensor.most}")
    if size > MAX_BYTES:
        raise ValueError(f"with {tensor.name}, the inputs pass the limit of {MAX_BYTES} bytes")


def _rows_of(columns: dict[str, list[Any]]) -> list[Fields]:
    """An input of one row applies to every prompt."""
    count = len(
        columns.get("text_input") or columns.get("input_ids") or columns.get("TOKENS_BATCH") or [0]
    )
    for name, values in columns.items():
        if len(values) not in (1, count) and "stop" not in columns:
            raise ValueError(f"{name} has {len(values)} rows, but the request has {count}")
    return [
        {name: values[row % len(values)] for name, values in columns.items()}
        for row in range(count)
    ]
