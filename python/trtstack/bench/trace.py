"""A recorded workload, in JSON Lines or CSV. docs/tuning.md gives the fields."""

import math
import random
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trtstack.bench.workload import Lengths, Prompt, Session, Turn, draw_tokens, spell
from trtstack.support.text_files import (
    JSON_SUFFIXES,
    Record,
    fields_of,
    format_suffix,
    json_values,
    read_text,
    table_rows,
)

_HASH_BLOCK = 512  # tokens for each of hash_ids, as in the Mooncake traces
_MOST_TOKENS = 1 << 24
# In trtllm-bench's data sets, "logits" are token ids.
_PROMPTS = ("input_ids", "logits", "prompt_token_ids", "messages", "prompt")
_INPUT_LENGTHS = (
    *("input_length", "input_len", "input_tokens", "prompt_tokens", "context_tokens"),
    *("request_tokens", "num_prefill_tokens"),
)
_OUTPUT_LENGTHS = (
    *("output_length", "output_len", "output_tokens", "completion_tokens", "generated_tokens"),
    *("response_tokens", "num_decode_tokens"),
    *("max_completion_tokens", "max_output_tokens", "max_new_tokens", "max_tokens"),
)
_TIMES = {"timestamp": 1e-3, "timestamp_ms": 1e-3, "timestamp_s": 1.0, "arrived_at": 1.0}  # seconds
_COLUMNS = (*_INPUT_LENGTHS, *_PROMPTS, *_OUTPUT_LENGTHS, *_TIMES, "hash_ids")
_KNOWN = (*_COLUMNS, "task_id")
_JSON_COLUMNS = (*_PROMPTS[:-1], "hash_ids")
_STARTS_AS_JSON = re.compile(r"[\s\ufeff]*(\{|\[\s*[{\]]|$)")
_COUNT = re.compile(r"\s*[0-9]{1,9}(\.00?|(\.[0-9]+)?[eE]\+?[0-9]+)?\s*")  # 1.000 may be a thousand


@dataclass(frozen=True)
class _Clock:
    kind: str
    unit: float  # in seconds


@dataclass(frozen=True)
class _Request:
    prompt: Prompt | int  # or only its length
    hash_ids: list[Any]
    max_tokens: int | None
    clock: _Clock | None
    time: float


class Trace:
    """`output_len` is for the requests that have no length of their own."""

    def __init__(self, path: Path, token_ids: bool, output_len: Lengths | None = None) -> None:
        self._token_ids, self._output_len = token_ids, output_len
        self._requests: list[_Request] = []
        self.unused_fields: dict[str, None] = {}
        for place, fields in _records(path):
            self._requests.append(request := _read_request(place, fields))
            self.unused_fields |= dict.fromkeys(name for name in fields if name not in _KNOWN)
            if request.max_tokens is None and output_len is None:
                raise ValueError(f'{place}: a request needs "output_length", or give --output-len')
            if request.clock != (first := self._requests[0].clock):
                kinds = [
                    clock.kind if clock else "no timestamp" for clock in (request.clock, first)
                ]
                raise ValueError(f"{place}: this request has {kinds[0]}, but the first {kinds[1]}")
        if not self._requests:
            raise ValueError(f"{path} holds no requests")
        if output_len is not None and all(request.max_tokens for request in self._requests):
            raise ValueError(f"each request of {path} has its length: leave out --output-len")
        self.is_timed = self._requests[0].clock is not None
        self._requests.sort(key=lambda request: request.time)
        if _may_be_days(self._requests):
            raise ValueError(
                f"{path}: the timestamps look like a spreadsheet's days. Save them as times such "
                'as 2025-01-31T12:00:01.5, or name the field "timestamp_ms" if they are that'
            )

    def __len__(self) -> int:
        return len(self._requests)

    def sessions(self, count: int, seed: str) -> list[Session]:
        sizes, words = random.Random(0), random.Random(seed)  # every run has the same lengths
        clock, start = self._requests[0].clock, self._requests[0].time

        def prompt_of(request: _Request) -> Prompt:
            if not isinstance(request.prompt, int):
                return request.prompt
            blocks = (random.Random(f"{seed}/{block}") for block in request.hash_ids)
            tokens = [token for block in blocks for token in draw_tokens(block, _HASH_BLOCK)]
            tokens += draw_tokens(words, max(0, request.prompt - len(tokens)))
            return spell(tokens[: request.prompt], self._token_ids)

        def length_of(request: _Request) -> int:
            return request.max_tokens or (self._output_len.draw(sizes) if self._output_len else 0)

        return [
            Session(
                [Turn(prompt_of(request), length_of(request))],
                round((request.time - start) * _unit(clock, start), 6) if clock else None,
            )
            for request in self._requests[:count]
        ]


def _records(path: Path) -> Iterator[Record]:
    """Each request's fields, with the usage that a log has of it."""
    text = read_text(path)
    records: Iterable[Record] = json_values(text, path)
    if format_suffix(path) not in JSON_SUFFIXES and not _STARTS_AS_JSON.match(text):
        records = table_rows(text, path, _COLUMNS, _JSON_COLUMNS)
    for place, value in records:
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                raise ValueError(f"{place}: a request is a JSON object")
            fields = {name: field for name, field in fields_of(item).items() if field is not None}
            usage = fields_of(fields.pop("usage", fields_of(fields.get("response")).get("usage")))
            yield place, {name: usage[name] for name in _COLUMNS if usage.get(name)} | fields


def _read_request(place: str, fields: dict[str, Any]) -> _Request:
    given = [fields[name] for name in _PROMPTS if name in fields]
    if given and not isinstance(given[0], str | list):
        raise ValueError(f"{place}: a prompt is text, token ids or messages, not {given[0]!r}")
    if not isinstance(hash_ids := fields.get("hash_ids", []), list):
        raise ValueError(f"{place}: hash_ids must be a list")
    if (prompt := given[0] if given else _length(place, fields, _INPUT_LENGTHS)) is None:
        raise ValueError(f'{place}: a request needs "prompt" or "input_length"')
    max_tokens = _length(place, fields, _OUTPUT_LENGTHS)
    return _Request(prompt, hash_ids, max_tokens, *_time(place, fields))


def _length(place: str, fields: dict[str, Any], names: tuple[str, ...]) -> int | None:
    if (name := next((name for name in names if name in fields), None)) is None:
        return None
    count = float(text) if _COUNT.fullmatch(text := str(fields[name])) else 0
    if not 1 <= count <= _MOST_TOKENS or count % 1:
        raise ValueError(f"{place}: {name} must be a count of tokens, not {fields[name]!r}")
    return int(count)


def _time(place: str, fields: dict[str, Any]) -> tuple[_Clock | None, float]:
    if (name := next((name for name in _TIMES if name in fields), None)) is None:
        return None, 0
    text = str(fields[name]).strip()
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            is_burst_gpt = "request_tokens" in fields  # whose timestamps are seconds
            return _Clock(f"a number in {name}", 1 if is_burst_gpt else _TIMES[name]), number
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{place}: {name} must be a number such as 1500.5, "
            f"or a time such as 2025-01-31T12:00:01.5Z, not {fields[name]!r}"
        ) from None
    if moment.tzinfo is None:
        return _Clock("a time with no zone", 1), moment.replace(tzinfo=UTC).timestamp()
    return _Clock("a time with a zone", 1), moment.timestamp()


def _may_be_days(requests: list[_Request]) -> bool:
    first, last = requests[0], requests[-1]
    has_no_unit = first.clock is not None and first.clock.kind.endswith("timestamp")
    is_recent = 43_831 <= first.time <= last.time < 54_789  # 2020 to 2050
    return has_no_unit and is_recent and any(request.time % 1 for request in requests)


def _unit(clock: _Clock, start: float) -> float:
    """Unix time shows its own unit: only one gives a date from 2001 to 2286."""
    return next((unit for unit in (1, 1e-3, 1e-6, 1e-9) if 1e9 <= start * unit < 1e10), clock.unit)
