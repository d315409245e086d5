"""JSON as the server sends it, in parts where it is long."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pydantic_core


@dataclass(frozen=True, slots=True)
class Encoded:
    """One value's JSON. Values may share parts, and a generator's are made as they are sent."""

    parts: Iterable[bytes]


def to_json(value: Any) -> bytes:
    """ASCII only: some readers of events also end a line at U+2028 or U+0085."""
    try:
        return pydantic_core.to_json(value, ensure_ascii=True)  # several times faster
    except ValueError:  # a lone surrogate
        return json.dumps(value, separators=(",", ":")).encode()


def in_parts(fields: Mapping[str, Any]) -> Iterator[bytes]:
    """A JSON object, some of whose own fields may be `Encoded`."""
    plain = {name: value for name, value in fields.items() if not isinstance(value, Encoded)}
    yield to_json(plain)[:-1]
    separator = b"," if plain else b""
    for name, value in fields.items():
        if name not in plain:
            yield b"%b%b:" % (separator, to_json(name))
            yield from value.parts
            separator = b","
    yield b"}"


def array_in_parts(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield b"["
    for index, parts in enumerate(items):
        if index:
            yield b","
        yield from parts
    yield b"]"
