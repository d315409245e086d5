"""Reads text, JSON Lines and tables as people save them: any Unicode encoding, any line ending."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

Record: TypeAlias = tuple[str, Any]  # its file and line, and its value

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joined files carry byte-order marks in the middle
_STARTS_AS_JSON = re.compile(r"\s*[{\[]")
_DELIMITERS = "\0,;\t|"  # the first, which no text holds, is for a table of one column
_LINES_TO_HEADER = 20
_ENVELOPES = ("request", "body", "params")  # of logs, and of OpenAI's and Anthropic's batches


class UnknownFieldsError(ValueError):
    """A record or a table has none of the fields that its reader looks for."""


def format_suffix(path: Path) -> str:
    """.jsonl for train.JSONL.gz."""
    return (Path(path.stem) if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        data = _DECOMPRESSORS.get(path.suffix.lower(), bytes)(data)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path} cannot be decompressed: {error}") from None
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise ValueError(f"{path} is not text, or not saved as UTF-8: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text: save it as plain text, JSON Lines or CSV")
    return text


def json_values(text: str, path: Path) -> Iterator[Record]:
    """Each top-level value, whether there is one a line or one in all."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while found := _NOT_SPACE.search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: not valid JSON ({error})") from None
        yield f"{path}, line {line}", value
        line += text.count("\n", found.start(), position)


def table_rows(
    text: str, path: Path, known: Collection[str], lists: Collection[str]
) -> Iterator[Record]:
    """Each row as a dict, with None for an empty cell. The columns in `lists` hold JSON.

    The header is the first line that names a `known` column, and it shows the delimiter.
    """
    lines = io.StringIO(text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    above, delimiter, names = _find_header(lines, path, known)
    rows, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), above
    try:
        for cells in rows:
            place, line = f"{path}, line {line + 1}", above + rows.line_num
            if any(map(str.strip, cells[len(names) :])):
                raise ValueError(
                    f"{place}: more cells than columns; quote those with {delimiter!r}"
                )
            if any(map(str.strip, cells)) and list(map(_plain_name, cells)) != names:
                named = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
                yield place, {name: _cell(place, name, cell, lists) for name, cell in named if name}
    except csv.Error as error:
        raise ValueError(f"{path}, line {line + 1}: not valid CSV ({error})") from None


def _find_header(
    lines: Iterator[str], path: Path, known: Collection[str]
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(itertools.islice(lines, _LINES_TO_HEADER), 1):
        splits = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in _DELIMITERS
        }
        delimiter = max(splits, key=lambda d: len(splits[d]))
        names = list(map(_plain_name, splits[delimiter]))
        if found := [name for name in names if name in known]:
            if len(set(found)) < len(found):
                raise ValueError(f"{path}, line {number}: two columns have the same name")
            return number, delimiter, names
    raise UnknownFieldsError(
        f'{path}, line 1: a table needs a header, with a column such as "{next(iter(known))}"'
    )


def _cell(place: str, name: str, cell: str, lists: Collection[str]) -> Any:
    if not cell.strip():
        return None
    try:
        return json.loads(cell) if name in lists else cell
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place}: {name} is not valid JSON ({error})") from None


def fields_of(value: Any) -> dict[str, Any]:
    """A record's fields by their plain names, with those of a request that it wraps."""
    items = value.items() if isinstance(value, dict) else ()
    fields = {_plain_name(name): field for name, field in items}
    for name in fields.keys() & {*_ENVELOPES, "messages", "response"}:
        fields[name] = _unquoted(fields[name])
    for name in _ENVELOPES:
        if isinstance(fields.get(name), dict):
            wrapped = fields_of(fields.pop(name))
            fields |= wrapped
    return fields


def _unquoted(field: Any) -> Any:
    """A database's log has requests and responses as text. An answer that is JSON stays text."""
    if isinstance(field, str) and _STARTS_AS_JSON.match(field):
        with suppress(ValueError, RecursionError):
            match value := json.loads(field):
                case {"messages": [*_]} | {"choices": [{}, *_]} | {"role": _} | [{"role": _}, *_]:
                    return value
    return field


def _plain_name(name: str) -> str:
    """context_tokens for ContextTokens, or for "Context tokens"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return "_".join(re.findall(r"\w+", words))
