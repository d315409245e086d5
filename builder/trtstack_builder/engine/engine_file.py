"""Writes rankN.engine, as docs/internals/engine-format.md describes it."""

import hashlib
import json
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from io import BufferedRandom, BytesIO
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.quantize.formats import NUMPY_TYPES
from trtstack_builder.targets.arena import align

FORMAT_VERSION = 2
_HEADER = struct.Struct("<8sIIQQQQ")
_DATA_OFFSET = 4096
_RECORDS_OF_A_MATRIX = 512  # bytes, roughly, in the plan and among its sources
_TYPE_NAMES = {dtype: name for name, dtype in NUMPY_TYPES.items()}

Json = dict[str, Any]


def constant_of(array: NDArray[Any], offset: int) -> Json:
    return {"dtype": _TYPE_NAMES[array.dtype], "offset": offset, "size": array.nbytes}


class WeightFile(Protocol):
    def add_weight(self, name: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Json]:
        """Stores a matrix's arrays, and returns them as constants."""


class EngineFile:
    """Normally writes each array at once, so that none need stay in memory.

    With `hold`, meant for a few arrays that are added many times, it writes nothing until
    `finish`. The header is then known from the start, and hashing can run beside writing.
    """

    def __init__(self, file: BufferedRandom | BytesIO, *, hold: bool) -> None:
        self._file = file
        self._held: list[bytes | memoryview] | None = [] if hold else None
        self._data_size = 0
        file.seek(_DATA_OFFSET)

    @property
    def size(self) -> int:
        """So far: its plan is still to come."""
        return _DATA_OFFSET + self._data_size

    def add(self, array: NDArray[Any]) -> Json:
        """Appends an array to the data section, and returns it as a constant of the plan."""
        constant = constant_of(array, self._data_size)
        self._append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._append(bytes(align(array.nbytes) - array.nbytes))
        self._data_size += align(array.nbytes)
        return constant

    def add_weight(self, name: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Json]:
        return {field: self.add(array) for field, array in arrays.items()}

    def finish(self, plan: Json) -> str:
        """Completes the file, and returns its SHA-256."""
        text = json.dumps(plan, separators=(",", ":")).encode()
        self._append(text)
        header = self._write_header(len(text))
        if self._held is None:
            self._file.seek(0)
            return hashlib.file_digest(self._file, "sha256").hexdigest()
        digest = hashlib.sha256(header)
        with ThreadPoolExecutor(1) as hasher:
            for piece in self._held:
                hashing = hasher.submit(digest.update, piece)
                self._file.write(piece)
                hashing.result()
        return digest.hexdigest()

    def _write_header(self, plan_size: int) -> bytes:
        sections = (_DATA_OFFSET, self._data_size, _DATA_OFFSET + self._data_size, plan_size)
        header = _HEADER.pack(b"TRTSTACK", FORMAT_VERSION, 0, *sections).ljust(_DATA_OFFSET, b"\0")
        self._file.seek(0)
        self._file.write(header)
        return header

    def _append(self, piece: bytes | memoryview) -> None:
        if self._held is None:
            self._file.write(piece)
        else:
            self._held.append(piece)


class HollowFile(EngineFile):
    """Counts its arrays' bytes, and leaves a hole for them. It has no hash."""

    def add(self, array: NDArray[Any]) -> Json:
        constant = constant_of(array, self._data_size)
        self._data_size += align(array.nbytes)
        return constant

    def finish(self, plan: Json) -> str:
        """Also makes room for the experts that the first of their layer stands for."""
        for experts in (op["experts"] for op in plan["operations"] if op["op"] == "experts"):
            for weight in (plan["weights"][name] for name in experts[0].values()):
                arrays = (align(each["size"]) for each in weight.values() if isinstance(each, dict))
                self._data_size += (len(experts) - 1) * align(sum(arrays) + _RECORDS_OF_A_MATRIX)
        self._file.seek(self.size)
        self._write_header(self._file.write(json.dumps(plan, separators=(",", ":")).encode()))
        return ""
