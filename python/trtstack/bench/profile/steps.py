"""The steps that a `Profiler` recorded, as arrays with an entry for each."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]


class Steps:
    def __init__(self, recorded: Sequence[dict[str, Any]]) -> None:
        # [rank, step, mark] in nanoseconds. A part of a step lies between two marks.
        self.times: Counts = np.array([step["times"] for step in recorded]).swapaxes(0, 1)
        self.sequences: Counts = np.array([len(step["slices"]) for step in recorded])
        self.outputs: Counts = np.array([step["num_outputs"] for step in recorded])
        self.samples: Counts = np.array([step["num_samples"] for step in recorded])
        slices = [np.array(step["slices"]) for step in recorded]
        self._cached, self._computed = np.concatenate(slices).T
        self.tokens = self._sum_by_step(self._computed)
        # A step that verifies drafts wants logits for all its tokens, and so counts as decoding.
        self.has_prefill = self.tokens > self.outputs
        self.follows_idle = np.array(
            [True, *(not _continues(*pair) for pair in itertools.pairwise(slices))]
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def pauses(self) -> Counts:
        """[rank, step]: nanoseconds since the end of the step before."""
        return np.pad(self.times[:, 1:, 0] - self.times[:, :-1, -1], ((0, 0), (1, 0)))

    def positions_seen(self, window: int | None) -> Counts:
        """Cache positions that attention writes or reads, each counted once."""
        earlier = np.minimum(self._cached, window - 1) if window else self._cached
        return self._sum_by_step(earlier + self._computed)

    def scores(self, window: int | None) -> Counts:
        """Pairs of a token and a position that it attends to."""

        def of_first(tokens: Counts) -> Counts:
            growing = np.minimum(tokens, window) if window else tokens
            return growing * (growing + 1) // 2 + (tokens - growing) * growing

        return self._sum_by_step(of_first(self._cached + self._computed) - of_first(self._cached))

    def _sum_by_step(self, by_slice: Counts) -> Counts:
        return np.add.reduceat(by_slice, np.cumsum(self.sequences) - self.sequences)


def _continues(before: Counts, after: Counts) -> bool:
    """Whether a slice starts where one of the step before ended, or within its drafts."""
    ahead = after[:, :1] - before[:, 0]
    return bool(((ahead > 0) & (ahead <= before[:, 1])).any())
