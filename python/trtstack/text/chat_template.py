"""Renders chat templates in the dialect of Jinja that transformers defines.

A template comes from a checkpoint, so it runs in a sandbox and sees only plain data.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


def render(source: str, messages: Sequence[Mapping[str, Any]], context: Mapping[str, Any]) -> str:
    variables = _plain_data({**context, "messages": _checked_messages(messages)})
    try:
        return _compile(source).render(variables)
    except Exception as error:  # a template's expressions can raise anything
        raise ValueError(f"the chat template failed: {error}") from None


def _checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError("a conversation must be a list of one or more messages")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message:
            raise ValueError(f"message {index} must be a dict with a 'role'")
    # Templates test for missing keys, and would print a None.
    return [{key: value for key, value in m.items() if value is not None} for m in messages]


def _plain_data(variables: dict[str, Any]) -> Any:
    try:
        return json.loads(json.dumps(variables))
    except TypeError as error:
        raise ValueError(f"messages and tools must be plain JSON data: {error}") from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.from_string(source)
