"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

import bisect
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field


class StopMatcher:
    """Holds back text that could begin a stop string, until it is known whether it does.

    The match that ends first wins, and of those the longest, so the result does not depend on how
    the text is cut into pieces. A character costs the same however many and long the stops are.
    """

    def __init__(self, stops: Sequence[str], *, include_match: bool = False) -> None:
        key = tuple(stops)
        self._automaton = _automata.get(key) or _automata.setdefault(key, _Automaton(key))
        self._state = self._automaton.start
        self._include_match = include_match
        self.match: str | None = None

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """Returns the text that can be shown. Once `match` is set, the text has ended.

        With `may_stop` false, a stop string that ends in this piece is plain text.
        """
        if self.match is not None:
            return ""
        held = state = self._state
        for count, character in enumerate(piece, 1):
            state = state.next.get(character) or self._automaton.advance(state, character)
            if state.match is not None and may_stop:
                self.match, self._state = state.match, self._automaton.start
                hidden = 0 if self._include_match else len(state.match)
                return self._show(held, piece, held.length + count - hidden)
        self._state = state
        return self._show(held, piece, held.length + len(piece) - state.length)

    def flush(self) -> str:
        """Returns what is still held back, once no more text will come."""
        held, self._state = self._state, self._automaton.start
        return self._show(held, "", held.length)

    def _show(self, held: _State, piece: str, length: int) -> str:
        """The first `length` characters of the held text and the piece."""
        if held.length == 0:
            return piece[:length]
        stop = self._automaton.stops[held.first]
        return stop[: min(length, held.length)] + piece[: max(0, length - held.length)]


@dataclass(slots=True, eq=False)
class _State:
    """The text ends in the first `length` characters of the stops from `first` until `end`."""

    length: int
    first: int
    end: int
    shorter: _State | None  # the next longest such ending
    match: str | None  # the longest stop that the text ends in
    next: dict[str, _State] = field(default_factory=dict)


class _Automaton:
    """Aho-Corasick's, with only the states that a text has reached, so that set-up is one sort."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = sorted(set(stops))
        self.start = _State(0, 0, len(self.stops), None, None)

    def advance(self, state: _State | None, character: str) -> _State:
        """Finds the next state, and records it for this one and its shorter ones."""
        unknown = []
        while state is not None and character not in state.next:
            unknown.append(state)
            state = state.shorter
        reached = self.start if state is None else state.next[character]
        for state in reversed(unknown):
            reached = state.next[character] = self._extend(state, character, reached)
        return reached

    def _extend(self, state: _State, character: str, shorter: _State) -> _State:
        length = state.length + 1
        key = operator.itemgetter(slice(state.length, length))
        first = bisect.bisect_left(self.stops, character, state.first, state.end, key=key)
        end = bisect.bisect_right(self.stops, character, first, state.end, key=key)
        if first == end:
            return shorter
        match = self.stops[first] if len(self.stops[first]) == length else shorter.match
        if len(self.stops[end - 1]) == length:  # no stop goes on from here, so it need not be held
            return _State(shorter.length, shorter.first, shorter.end, shorter.shorter, match)
        return _State(length, first, end, shorter, match)


# Shared by the sequences and prompts that have the same stops, for as long as one of them runs.
_automata: weakref.WeakValueDictionary[tuple[str, ...], _Automaton] = weakref.WeakValueDictionary()
