"""Restricts what a request may generate."""

import json
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from trtstack.compat.request_options import GUIDE_OPTIONS, also_takes
from trtstack.executor import MAX_GUIDE_BYTES, GuidedDecodingParams

_GuideType = GuidedDecodingParams.GuideType
_ESCAPES = {code: rf"\x{code:02x}" for code in range(0x80) if not chr(code).isalnum()}


@also_takes(GUIDE_OPTIONS)
@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Names are vLLM's. Exactly one is set."""

    json: Any = None  # a JSON Schema, as a dict or as text, or a pydantic model class
    json_object: bool | None = None  # any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark

    def __post_init__(self) -> None:
        names = [field.name for field in fields(self)]
        given = [name for name in names if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise ValueError(f"structured_outputs needs exactly one of {names}, but has {given}")
        for name in ("regex", "grammar"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"structured_outputs.{name} must be text")
        self.to_guided_decoding_params()

    def to_guided_decoding_params(self) -> GuidedDecodingParams:
        if self.json_object:
            return GuidedDecodingParams(_GuideType.JSON)
        if self.regex is not None:
            return _guide(_GuideType.REGEX, self.regex)
        if self.choice is not None:
            return _guide(_GuideType.REGEX, _any_of(self.choice))
        if self.grammar is not None:
            return _guide(_GuideType.EBNF_GRAMMAR, self.grammar)
        return _guide(_GuideType.JSON_SCHEMA, _schema_text(self.json))


def _guide(guide_type: _GuideType, text: str) -> GuidedDecodingParams:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("structured_outputs holds text that is not valid Unicode") from None
    return GuidedDecodingParams(guide_type, text)


def _any_of(choices: Sequence[str]) -> str:
    is_list = isinstance(choices, Sequence) and not isinstance(choices, str)
    if not (is_list and choices and all(isinstance(choice, str) for choice in choices)):
        raise ValueError(
            f"structured_outputs.choice must list one or more strings, not {reprlib.repr(choices)}"
        )
    if len(choices) > MAX_GUIDE_BYTES or len(choices) + sum(map(len, choices)) > MAX_GUIDE_BYTES:
        raise ValueError(
            f"structured_outputs.choice has more than {MAX_GUIDE_BYTES} characters in all"
        )
    # Not re.escape: llguidance reads Rust's syntax, in which other characters are special.
    return "|".join(choice.translate(_ESCAPES) for choice in choices)


def _schema_text(schema: Any) -> str:
    if isinstance(schema, str):
        return schema.removeprefix("\ufeff")
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        return json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"structured_outputs.json is not a JSON Schema: {error}") from None
