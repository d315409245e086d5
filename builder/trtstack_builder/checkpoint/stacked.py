"""Experts that are stored as one tensor a layer, seen as a matrix for each expert."""

import re
from dataclasses import dataclass

from trtstack_builder.checkpoint.raw import RawTensor

STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Stacking:
    transposed: bool = False  # [experts, inputs, outputs]
    interleaved: bool = False  # whether gate and up alternate, or each has half of the outputs
    may_be_transposed: bool = False  # files differ, and a stack's shape tells

    def rows_of(self, stack: str, part: str, rows: int) -> slice:
        """Which of an expert's `rows` outputs in the stack are the part's."""
        index, count = STACKS[stack].index(part), len(STACKS[stack])
        if self.interleaved:
            return slice(index, rows, count)
        return slice(index * rows // count, (index + 1) * rows // count)


def unstacked(name: str, stored: RawTensor, stacking: Stacking) -> dict[str, RawTensor]:
    """The tensors that a stored one holds, by name. For most, that is just itself."""
    match = re.fullmatch(r"(.*\.experts)\.(gate_up_proj|down_proj)", name)
    if not (match and len(stored.shape) == 3 and stored.is_readable):
        return {name: stored}
    stack = stored.transposed() if stacking.transposed else stored
    experts, rows, _ = stack.shape
    if rows % len(STACKS[match[2]]):
        return {name: stored}
    return {
        f"{match[1]}.{expert}.{part}.weight": stack.item(expert).rows(
            stacking.rows_of(match[2], part, rows)
        )
        for expert in range(experts)
        for part in STACKS[match[2]]
    }
