"""A recorded workload, in JSON Lines. docs/benchmarking.md gives the fields."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtstack.bench.workload import Prompt, Session, Turn, draw_tokens, spell
from trtstack.text_files import json_values, read_text

_HASH_BLOCK = 512  # tokens for each of hash_ids, as in the Mooncake traces
_MOST_TOKENS = 1 << 24
_INPUT_LENGTHS = ("input_length", "input_len", "input_tokens")
_OUTPUT_LENGTHS = ("output_length", "output_len", "output_tokens", "max_tokens")


@dataclass(frozen=True)
class _Record:
    prompt: Prompt | int  # or only its length
    hash_ids: list[Any]
    max_tokens: int
    timestamp_ms: float | None


class Trace:
    def __init__(self, path: Path, token_ids: bool) -> None:
        self._token_ids = token_ids
        self._records = [
            _read_record(place, item)
            for place, value in json_values(read_text(path), path)
            for item in (value if isinstance(value, list) else [value])
        ]
        times = [record.timestamp_ms for record in self._records]
        if not times:
            raise ValueError(f"{path} holds no requests")
        self.is_timed = None not in times
        if not self.is_timed and any(time is not None for time in times):
            raise ValueError(f"{path}: either every request has a timestamp, or none")
        self._records.sort(key=lambda record: record.timestamp_ms or 0)

    def __len__(self) -> int:
        return len(self._records)

    def sessions(self, count: int, seed: str) -> list[Session]:
        words, start = random.Random(seed), self._records[0].timestamp_ms or 0

        def prompt_of(record: _Record) -> Prompt:
            if not isinstance(record.prompt, int):
                return record.prompt
            blocks = (random.Random(f"{seed}/{block}") for block in record.hash_ids)
            tokens = [token for block in blocks for token in draw_tokens(block, _HASH_BLOCK)]
            tokens += draw_tokens(words, max(0, record.prompt - len(tokens)))
            return spell(tokens[: record.prompt], self._token_ids)

        return [
            Session(
                [Turn(prompt_of(record), record.max_tokens)],
                None if record.timestamp_ms is None else (record.timestamp_ms - start) / 1000,
            )
            for record in self._records[:count]
        ]


def _read_record(place: str, value: Any) -> _Record:
    if not isinstance(value, dict):
        raise ValueError(f"{place}: a request is a JSON object")
    fields = {name.strip().lower(): item for name, item in value.items() if item is not None}
    given = [fields[name] for name in ("input_ids", "messages", "prompt") if name in fields]
    if given and not isinstance(given[0], str | list):
        raise ValueError(f"{place}: a prompt is text, token ids or messages, not {given[0]!r}")
    if not isinstance(hash_ids := fields.get("hash_ids", []), list):
        raise ValueError(f"{place}: hash_ids must be a list")
    timestamp = fields.get("timestamp")
    if timestamp is not None and not (type(timestamp) in (int, float) and abs(timestamp) < 1e18):
        raise ValueError(f"{place}: timestamp must be in milliseconds, not {timestamp!r}")
    prompt = given[0] if given else _length(place, fields, _INPUT_LENGTHS, '"prompt" or ')
    return _Record(prompt, hash_ids, _length(place, fields, _OUTPUT_LENGTHS), timestamp)


def _length(place: str, fields: dict[str, Any], names: tuple[str, ...], other: str = "") -> int:
    name = next((name for name in names if name in fields), None)
    if name is None:
        raise ValueError(f'{place}: a request needs {other}"{names[0]}"')
    length = fields[name]
    if type(length) not in (int, float) or not 1 <= length <= _MOST_TOKENS or length % 1:
        raise ValueError(f"{place}: {name} must be a count of tokens, not {length!r}")
    return int(length)
