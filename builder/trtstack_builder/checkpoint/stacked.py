"""Experts that are stored as one tensor a layer, seen as a matrix for each expert."""

import re

from trtstack_builder.checkpoint.raw import RawTensor

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def unstacked(name: str, stored: RawTensor) -> dict[str, RawTensor]:
    """The tensors that a stored one holds, by name. For most, that is just itself."""
    match, shape = re.fullmatch(r"(.*\.experts)\.(\w+)", name), stored.shape
    parts = _STACKS.get(match[2]) if match else None
    if not (match and parts and len(shape) == 3 and stored.is_readable) or shape[1] % len(parts):
        return {name: stored}
    rows = shape[1] // len(parts)
    return {
        f"{match[1]}.{expert}.{part}.weight": stored.rows(
            expert * shape[1] + index * rows, (rows, shape[2])
        )
        for expert in range(shape[0])
        for index, part in enumerate(parts)
    }
