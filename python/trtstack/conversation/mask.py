"""Tells users' text from the template's, in the prompt that is made of both.

Before the template runs, each character of users' text that could begin a control token is
exchanged for a stand-in. So whatever the template joins, trims or deletes, a control token in its
output is its own. Putting the characters back gives the prompt, position for position.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

_BRACKETS = "<["
# Printable and caseless, so that no filter changes them. Rare ones come first.
_CANDIDATES = [*range(0xA000, 0xA480, 36), *range(0x3400, 0x4DB0, 205), *range(0xAC01, 0xD7A0, 349)]


class Mask:
    def __init__(self, tokens: Collection[str], data: Any) -> None:
        """`data` is everything that can reach the prompt, the template too."""
        unused = _unused_characters(json.dumps(data))
        # Any other first character is too common, so those tokens are masked only where whole.
        starts = {token[0] if token[0] in _BRACKETS else token for token in tokens}
        self._stand_ins = {first: next(unused) for first in sorted({s[0] for s in starts})}
        self._exchanges = [(s, self._stand_ins[s[0]] + s[1:]) for s in sorted(starts)]
        self.end = next(unused)  # for the caller, to mark a place

    def apply(self, data: Any, *, keep: Sequence[str] = ()) -> Any:
        """Copies JSON data, with every string masked but for the tags in `keep`."""
        if isinstance(data, str):
            for plain, masked in self._exchanges:
                data = data.replace(plain, masked)
            for tag in keep:
                data = data.replace(self.apply(tag), tag)
            return data
        if isinstance(data, dict):
            return {self.apply(key): self.apply(value) for key, value in data.items()}
        return [self.apply(item) for item in data] if isinstance(data, list) else data

    def unescape(self, text: str) -> str:
        """A template may have written users' text as JSON in ASCII."""
        for stand_in in self._stand_ins.values():
            text = text.replace(_escaped(stand_in), stand_in)
        return text

    def remove(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text


def _unused_characters(ascii_json: str) -> Iterator[str]:
    yield from (c for c in map(chr, _CANDIDATES) if _escaped(c) not in ascii_json)
    raise ValueError("the conversation holds nearly all of Unicode, and cannot be encoded")


def _escaped(character: str) -> str:
    return f"\\u{ord(character):04x}"
