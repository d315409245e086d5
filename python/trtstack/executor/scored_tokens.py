"""Log-probabilities of tokens and their alternatives."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, overload


class ScoredToken(NamedTuple):
    token_id: int
    log_prob: float
    top: list[tuple[int, float]]  # the likeliest (token id, log-probability) pairs, best first


class ScoredTokens(Sequence[ScoredToken]):
    """Reads like a list, but packs a pair into 8 bytes, where Python's objects take over 100.

    `token_ids` and `log_probs` are [tokens, width]: each token's own, then its alternatives'.
    """

    __slots__ = ("log_probs", "token_ids", "width")

    def __init__(
        self, width: int = 1, token_ids: Iterable[int] = (), log_probs: Iterable[float] = ()
    ) -> None:
        """Takes numbers, or the bytes of int32 and float32 values."""
        self.width = width
        self.token_ids = array("i", token_ids)
        self.log_probs = array("f", log_probs)

    def __len__(self) -> int:
        return len(self.token_ids) // self.width

    @overload
    def __getitem__(self, index: int) -> ScoredToken: ...
    @overload
    def __getitem__(self, index: slice) -> ScoredTokens: ...

    def __getitem__(self, index: int | slice) -> ScoredToken | ScoredTokens:
        if not isinstance(index, slice):
            own, *top = zip(*self._rows(range(len(self))[index], 1), strict=True)
            return ScoredToken(*own, top)
        rows = range(len(self))[index]
        if rows.step == 1:
            return ScoredTokens(self.width, *self._rows(rows.start, len(rows)))
        picked = ScoredTokens()
        for row in rows:
            picked += self[row : row + 1]
        return picked

    def __iter__(self) -> Iterator[ScoredToken]:
        return map(self.__getitem__, range(len(self)))

    def __iadd__(self, other: Iterable[ScoredToken]) -> ScoredTokens:
        if not isinstance(other, ScoredTokens):
            for token_id, log_prob, top in other:
                self += ScoredTokens(1 + len(top), *zip((token_id, log_prob), *top, strict=True))
        elif other:
            if self and self.width != other.width:
                raise ValueError("these tokens were scored with other numbers of alternatives")
            self.width = other.width
            self.token_ids += other.token_ids
            self.log_probs += other.log_probs
        return self

    def __add__(self, other: Iterable[ScoredToken]) -> Sequence[ScoredToken]:
        return [*self, *other]

    def __radd__(self, other: Iterable[ScoredToken]) -> list[ScoredToken]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScoredTokens | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def _rows(self, first: int, count: int) -> tuple[array[int], array[float]]:
        values = slice(first * self.width, (first + count) * self.width)
        return self.token_ids[values], self.log_probs[values]
