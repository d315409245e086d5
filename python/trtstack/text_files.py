"""Reads text and JSON Lines as people save them: any Unicode encoding, any line ending."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joined files carry byte-order marks in the middle


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise ValueError(f"{path} is not text, or not saved as UTF-8: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text: save it as plain text or JSON Lines")
    return text


def json_values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each top-level value and its place, whether there is one a line or one in all."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while found := _NOT_SPACE.search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: not valid JSON ({error})") from None
        yield f"{path}, line {line}", value
        line += text.count("\n", found.start(), position)
