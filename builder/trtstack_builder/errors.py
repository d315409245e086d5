"""How a build reports what its user can put right."""

from collections.abc import Callable, Sequence

Notify = Callable[[str], None]  # takes a notice: something that the user should know
Progress = Callable[[str, int, int], None]  # a stage's name, the work done, and the work in all


class BuildError(ValueError):
    """A failure caused by the checkpoint, the options or the machine. The message is one line."""


def listing(items: Sequence[str], most: int = 12) -> str:
    """Joins items for a message, and counts those that would make it too long."""
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"
