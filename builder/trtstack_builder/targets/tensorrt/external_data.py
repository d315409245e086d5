"""ONNX's file of weights, which has no limit of 2 GB as the model's own has."""

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder.engine.engine_file import Json, constant_of
from trtstack_builder.operations import operations_in
from trtstack_builder.targets.arena import align


class ExternalData:
    """Stacks the like arrays of a layer's experts with no gaps, so that they are one tensor."""

    def __init__(self, file: BinaryIO, graph: ir.Graph) -> None:
        self._file = file
        self._size = 0
        self._offsets: dict[tuple[str, str], int] = {}  # by a stack's first matrix and its field
        self._stacks: dict[str, list[str]] = {}  # by each of its matrices
        for node in operations_in(graph):
            for matrices in node.stacks():
                names = [str(matrix.name) for matrix in matrices]
                self._stacks |= dict.fromkeys(names, names)

    def add_weight(self, name: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Json]:
        stack, constants = self._stacks[name], {}
        for field, array in arrays.items():
            if (key := (stack[0], field)) not in self._offsets:
                self._offsets[key] = align(self._size)
                self._size = self._file.truncate(self._offsets[key] + len(stack) * array.nbytes)
            offset = self._file.seek(self._offsets[key] + stack.index(name) * array.nbytes)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            constants[field] = constant_of(array, offset)
        return constants
