"""Lists of stop strings and bad words."""

import reprlib
from collections.abc import Sequence


def require_words(name: str, words: Sequence[str]) -> None:
    if isinstance(words, str) or not all(isinstance(word, str) and word for word in words):
        raise ValueError(f"{name} must be a list of non-empty strings, not {reprlib.repr(words)}")
