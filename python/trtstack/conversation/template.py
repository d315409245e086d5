"""Renders chat templates in the dialect of Jinja that transformers defines.

A template comes from a checkpoint, so it runs in a sandbox and sees only plain data, and its
time and output are limited.
"""

import contextvars
import functools
import json
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox

MAX_SECONDS = 2  # of processor time
MAX_CHARACTERS = 1 << 26
_MAX_INTEGER_BITS = 1 << 16

_deadline: contextvars.ContextVar[float] = contextvars.ContextVar("deadline")


def check_template(source: str) -> None:
    """Raises ValueError if `source` is not a template."""
    if "{" not in source:
        raise ValueError("it has no Jinja in it")
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from None


def render(source: str, variables: Mapping[str, Any]) -> str:
    """`variables` must be plain data."""
    _deadline.set(time.thread_time() + MAX_SECONDS)
    pieces, length = [], 0
    try:
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            _check_length(length := length + len(piece))
    except Exception as error:  # a template's expressions can raise anything
        raise ValueError(f"the chat template failed: {error}") from None
    return "".join(pieces)


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise jinja2.TemplateError(f"it makes more than {MAX_CHARACTERS} characters")


@jinja2.pass_context  # keeps Jinja from calling it while compiling
def _in_time(_: jinja2.runtime.Context, value: Any) -> Any:
    if time.thread_time() > _deadline.get():
        raise jinja2.TemplateError(f"it takes more than {MAX_SECONDS} s")
    return value


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(
        self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any
    ) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            size = left.bit_length()
            bits = size * right if operator == "**" else size + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise jinja2.TemplateError(f"it makes a number of over {_MAX_INTEGER_BITS} bits")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


def plain_data(variables: Any) -> Any:
    """A copy with no methods for a template to call."""
    try:
        return json.loads(json.dumps(variables))
    except (TypeError, ValueError, RecursionError) as error:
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
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters.update(tojson=_to_json, in_time=_in_time)
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    tree = environment.parse(source)
    # Only loops and calls repeat work, so the clock is read as each of them begins.
    for loop in list(tree.find_all(jinja2.nodes.For)):
        loop.iter = _timed(loop.iter)
    for call in list(tree.find_all(jinja2.nodes.Call)):
        call.node = _timed(call.node)
    tree.set_environment(environment)
    return environment.from_string(tree)


def _timed(expression: jinja2.nodes.Node) -> jinja2.nodes.Expr:
    return jinja2.nodes.Filter(expression, "in_time", [], [], None, None, lineno=expression.lineno)
