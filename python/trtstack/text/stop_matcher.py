"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Holds back text that could begin a stop string, until it is known whether it does.

    The match that ends first wins, and of those the longest, so the result does not depend on how
    the text is cut into pieces.
    """

    def __init__(self, stops: Sequence[str], *, include_match: bool = False) -> None:
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._include_match = include_match
        self._held = ""
        self.match: str | None = None

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """Returns the text that can be shown. Once `match` is set, the text has ended.

        With `may_stop` false, a stop string that ends in this piece is plain text.
        """
        if self.match is not None:
            return ""
        text = self._held + piece
        if self._first_characters.isdisjoint(text):
            return text
        if may_stop and (found := self._first_match(text)):
            end, start = found
            self.match, self._held = text[start:end], ""
            return text[: end if self._include_match else start]
        shown = min((_partial_match_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[shown:]
        return text[:shown]

    def flush(self) -> str:
        """Returns what is still held back, once no more text will come."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """The (end, start) of the first match that ends beyond the held text."""
        spans = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                spans.append((start + len(stop), start))
        return min(spans, default=None)


def _partial_match_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that `stop` could complete begins, or `len(text)`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
