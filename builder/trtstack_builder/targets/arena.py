"""Places activations in one arena, so that those which are never alive together share bytes."""

from collections.abc import Mapping
from dataclasses import dataclass

ALIGNMENT = 256


@dataclass(frozen=True)
class Lifetime:
    size: int  # bytes a row
    first: int  # the operation that writes it
    last: int  # the last one that reads it

    def meets(self, other: "Lifetime") -> bool:
        """Both ends count, so an operation's output never overlaps its inputs."""
        return self.first <= other.last and other.first <= self.last


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_arena(lifetimes: Mapping[str, Lifetime]) -> tuple[dict[str, int], int]:
    """Returns each value's offset and the arena's size. The largest go first, to the lowest gap."""
    offsets: dict[str, int] = {}
    for name, life in sorted(lifetimes.items(), key=lambda item: -item[1].size):
        taken = sorted(
            (start, start + align(lifetimes[other].size))
            for other, start in offsets.items()
            if life.meets(lifetimes[other])
        )
        offset = 0
        for start, end in taken:
            if offset + life.size <= start:
                break
            offset = max(offset, end)
        offsets[name] = offset
    return offsets, max(offsets[name] + align(life.size) for name, life in lifetimes.items())
