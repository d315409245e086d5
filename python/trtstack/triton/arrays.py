"""Tensors as Triton lays them out in memory."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack.triton.link import split

DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "INT32": np.int32,
    "INT64": np.int64,
    "UINT64": np.uint64,
    "FP16": np.float16,
    "FP32": np.float32,
    "STRING": object,  # of bytes
}
_LENGTH = struct.Struct("I")


def pack_shape(shape: Sequence[int]) -> bytes:
    return struct.pack(f"{len(shape)}q", *shape)


def unpack_shape(data: bytes) -> tuple[int, ...]:
    return tuple(memoryview(data).cast("q"))


def pack(array: NDArray[Any]) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join([_LENGTH.pack(len(text)) + text for text in array.flat])


def unpack(dtype: str, shape: Sequence[int], data: bytes) -> NDArray[Any]:
    if dtype == "STRING":
        return np.array(list(split(data, _LENGTH)), object).reshape(shape)
    return np.frombuffer(data, DTYPES[dtype]).reshape(shape)
