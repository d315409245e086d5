"""Finds how much of a JSON Schema llguidance can enforce."""

import functools
import importlib
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from trtstack.executor import MAX_GUIDE_BYTES
from trtstack.support.extras import require_extra

Schema: TypeAlias = dict[str, Any]

_LONGEST_ERROR = 1000  # characters: it may quote the whole grammar
_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties", "prefixItems"}
_ONE_SCHEMA |= {"anyOf", "oneOf", "allOf"}  # or a list of them
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_NOTES = {"title", "description", "default", "examples", "$comment"}
_REFERENCES = {"$ref", "$defs", "definitions"}
_STRUCTURE = {"type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf"}
_STRUCTURE |= {*_REFERENCES, "x-guidance"}
_OF_ONE_VALUE = ["type", "enum", "pattern", "format", "minLength", "maxLength", "minimum"]
_OF_ONE_VALUE += ["maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]


def llguidance() -> Any:
    require_extra("serve", "a grammar", "llguidance")
    return importlib.import_module("llguidance")


@functools.lru_cache(maxsize=256)  # an agent sends the same tools with every turn
def grammar_error(grammar: str) -> str:
    """Why llguidance refuses a grammar, or "" if it does not."""
    return str(llguidance().LLMatcher.validate_grammar(grammar))[:_LONGEST_ERROR]


def schema_error(schema: Mapping[str, Any]) -> str:
    return grammar_error(json.dumps({"grammars": [{"json_schema": schema}]}, allow_nan=False))


def schema_as_hint(schema: Mapping[str, Any]) -> Schema:
    """The most of a schema that can be enforced. Whatever fits the schema fits the result."""
    if len(json.dumps(schema)) > MAX_GUIDE_BYTES:
        return {}
    hint: Schema = _rewritten(dict(schema), lambda each: _without(each, _NOTES))
    options = hint.get("x-guidance")
    hint["x-guidance"] = (options if isinstance(options, dict) else {}) | {"lenient": True}
    for loosen in (_without_bad_keywords, _structure_alone, lambda s: _without(s, _REFERENCES)):
        if not schema_error(hint):
            return hint
        hint = _rewritten(hint, loosen)
    return {} if schema_error(hint) else hint


def _rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Applies `change` to a schema and to each one inside it."""
    if isinstance(schema, list):
        return [_rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = change(schema)
    for key, value in schema.items():
        if key in _ONE_SCHEMA:
            schema[key] = _rewritten(value, change)
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            schema[key] = {name: _rewritten(each, change) for name, each in value.items()}
    return schema


def _without(schema: Schema, keys: set[str]) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}


def _without_bad_keywords(schema: Schema) -> Schema:
    """Such as a pattern with a lookaround, a huge bound, or a reference to another document."""
    bad = set()
    kept: Schema = {"x-guidance": {"lenient": True}}
    for key in filter(schema.__contains__, _OF_ONE_VALUE):
        if schema_error(kept | {key: schema[key]}):
            bad.add(key)
        else:
            kept[key] = schema[key]
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and schema_error(
        {"type": "object", "patternProperties": {pattern: {} for pattern in patterns}}
    ):
        bad |= {"patternProperties", "additionalProperties"}
    if not str(schema.get("$ref", "#")).startswith("#"):
        bad.add("$ref")
    return _without(schema, bad)


def _structure_alone(schema: Schema) -> Schema:
    kept = _STRUCTURE - ({"items"} if "prefixItems" in schema else set())
    kept |= set() if "patternProperties" in schema else {"additionalProperties"}
    return _without(schema, set(schema) - kept)
