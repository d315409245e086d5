"""A checkpoint's JSON files, and checked access to the fields of its config."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtstack_builder.errors import BuildError
from trtstack_builder.options import INT32_MAX

FLOAT32_MAX = 3.4e38


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BuildError(f"{path} is not valid JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise BuildError(f"{path} must hold a JSON object")
    return content


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < FLOAT32_MAX


@dataclass(frozen=True)
class Config:
    """The fields of config.json, or of an object inside it. A null counts as absent."""

    fields: dict[str, Any]
    prefix: str = ""  # of these fields' names in messages
    file: str = "config.json"

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def with_defaults(self, /, **defaults: object) -> "Config":
        """Fills in the fields that are left out. A null stays, as it may turn a feature off."""
        return Config(defaults | self.fields, self.prefix, self.file)

    def with_fields(self, /, **fields: object) -> "Config":
        return Config(self.fields | fields, self.prefix, self.file)

    def lowered(self, name: str) -> "Config":
        """For a field that is written in either case."""
        value = self.get(name)
        return self.with_fields(**{name: value.lower()}) if isinstance(value, str) else self

    def size(
        self, name: str, default: int | None = None, most: int = INT32_MAX, least: int = 1
    ) -> int:
        value = self._required(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.error(name, f"must be a whole number from {least} to {most}")
        return value

    def optional_size(self, name: str) -> int | None:
        return None if self.get(name) is None else self.size(name)

    def indices(self, name: str) -> list[int]:
        values = self.get(name, [])
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.error(name, "must be a list of whole numbers")
        return values

    def positive(self, name: str, default: float | None = None) -> float:
        value = self._required(name, default)
        if not _is_positive(value):
            raise self.error(name, "must be a positive number")
        return float(value)

    def optional_positive(self, name: str) -> float | None:
        return None if self.get(name) is None else self.positive(name)

    def positives(self, name: str, count: int) -> list[float]:
        values = self._required(name, None)
        is_list = isinstance(values, list) and len(values) == count
        if not (is_list and all(map(_is_positive, values))):
            raise self.error(name, f"must be a list of {count} positive numbers")
        return list(values)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.error(name, "must be true or false")
        return bool(value)

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        value = self.get(name, default)
        if not isinstance(value, str) or value not in choices:
            raise self.error(name, f"is not supported (supported: {', '.join(choices)})")
        return value

    def section(self, name: str) -> "Config":
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.error(name, "must be an object")
        return Config(value, f"{self.prefix}{name}.", self.file)

    def refuse_unless(self, **neutral: object) -> None:
        """Refuses features that we do not implement, given the value that turns each one off."""
        for name, value in neutral.items():
            if self.get(name, value) != value:
                raise self.error(name, "is not supported")

    def error(self, name: str, problem: str) -> BuildError:
        value = json.dumps(self.fields.get(name))
        shown = value if len(value) <= 80 else value[:77] + "..."
        return BuildError(f"{self.file}: {self.prefix}{name} = {shown} {problem}")

    def _required(self, name: str, default: object) -> Any:
        value = self.get(name, default)
        if value is None:
            raise BuildError(f"{self.file}: {self.prefix}{name} is missing")
        return value
