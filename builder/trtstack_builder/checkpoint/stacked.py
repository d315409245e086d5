"""Experts that are stored as one tensor a layer, seen as a matrix for each expert."""

import re
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class _Part:
    """Some rows of one expert. It has what we use of a safetensors slice."""

    stack: Any  # [experts, rows, columns]
    expert: int
    first_row: int
    rows: int

    def get_shape(self) -> list[int]:
        return [self.rows, self.stack.get_shape()[2]]

    def get_dtype(self) -> Any:
        return self.stack.get_dtype()

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop = self.first_row + rows.start, self.first_row + rows.stop
        matrix: NDArray[Any] = self.stack[self.expert : self.expert + 1, start:stop][0]
        return matrix


def unstacked(name: str, stored: Any) -> dict[str, Any]:
    """The tensors that a stored one holds, by name. For most, that is just itself."""
    match, shape = re.fullmatch(r"(.*\.experts)\.(\w+)", name), stored.get_shape()
    parts = _STACKS.get(match[2]) if match else None
    if not match or not parts or len(shape) != 3 or 0 in shape or shape[1] % len(parts):
        return {name: stored}
    rows = shape[1] // len(parts)
    return {
        f"{match[1]}.{expert}.{part}.weight": _Part(stored, expert, index * rows, rows)
        for expert in range(shape[0])
        for index, part in enumerate(parts)
    }
