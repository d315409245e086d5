"""How each family of models writes a tool call, and the grammar that holds it to that."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtstack.text import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Convention:
    """Calls read `marker before CALL (separator CALL)* after closing`. A CALL is a JSON object."""

    marker: str
    arguments_key: str = "arguments"
    before: str = ""
    separator: str | None = None  # None: each call has a marker of its own
    after: str = ""
    closing: str = ""
    bare: bool = False  # an answer that begins with a call needs no marker
    inner_markers: tuple[str, ...] = ()
    one_call_a_turn: bool = False  # its templates refuse more, though its models write them

    @property
    def markers(self) -> list[str]:
        return [text for text in (self.marker, self.closing, *self.inner_markers) if text]


CONVENTIONS = {
    "hermes": Convention(marker="<tool_call>", before="\n", after="\n", closing="</tool_call>"),
    "llama3_json": Convention(
        marker="<|python_tag|>",
        arguments_key="parameters",
        separator="; ",
        bare=True,
        one_call_a_turn=True,
    ),
    "mistral": Convention(
        marker="[TOOL_CALLS]",
        before="[",
        separator=", ",
        after="]",
        inner_markers=("[ARGS]", "[CALL_ID]"),
    ),
}

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# As models write JSON. Free white space would let a weak one pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def detect_convention(template: str) -> Convention | None:
    """A template that takes tools shows how their calls are written."""
    if "[TOOL_CALLS]" in template:
        return CONVENTIONS["mistral"]
    if "<tool_call>" in template and not any(tag in template for tag in ("<function=", "<arg_")):
        return CONVENTIONS["hermes"]  # the others put XML between the same tags
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return CONVENTIONS["llama3_json"]
    return None


def call_grammar(
    convention: Convention,
    tokenizer: Tokenizer,
    functions: Mapping[str, Mapping[str, Any] | None],
    *,
    several: bool,
    or_text: bool = False,
    or_json: Mapping[str, Any] | None = None,
) -> str:
    """Lark for calls of `functions` (name to schema), or else for plain text or a JSON answer."""

    def literal(text: str) -> str:
        # A grammar's text never matches an added token, which is what the model would write.
        token_id = tokenizer.added_ids.get(text)
        return f"<[{token_id}]>" if token_id is not None else json.dumps(text) if text else ""

    marker = "" if convention.bare else literal(convention.marker)
    more_calls = more_groups = ""
    if several and convention.separator is not None:
        more_calls = f"({literal(convention.separator)} call)*"
    elif several:
        more_groups = f'("\\n" {marker} group)*'
    before, after, closing = map(literal, (convention.before, convention.after, convention.closing))
    rules = [
        f"calls: group {more_groups}",
        f"group: {before} call {more_calls} {after} {closing}",
        *_call_rules(convention, functions),
    ]
    if or_json is not None:
        start = [f"start: {marker} calls | answer", f"answer: {_json_rule(or_json)}"]
    elif or_text:
        start = _text_or_calls(marker)
    else:
        start = [f"start: {marker} calls"]
    return "\n".join([*start, *rules])


def _call_rules(
    convention: Convention, functions: Mapping[str, Mapping[str, Any] | None]
) -> Sequence[str]:
    rules = ["call: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
    for index, (name, parameters) in enumerate(functions.items()):
        head = f'{{"name": {json.dumps(name)}, "{convention.arguments_key}": '
        schema = {**(parameters or _NO_PARAMETERS), "type": "object"}
        rules.append(f'call_{index}: {json.dumps(head)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_json_rule(schema)}")
    return rules


def _json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT}, allow_nan=False)}"


def _text_or_calls(marker: str) -> list[str]:
    if not marker:
        return ["start: calls | TEXT", r"TEXT: /\s*[^{\s](?s:.*)/"]
    if marker.startswith("<["):
        return [f"start: TEXT | TEXT? {marker} calls", "TEXT: /(?s:.+)/"]
    return ["start: TEXT | lead calls", f"lead[lazy]: TEXT {marker}", "TEXT: /(?s:.*)/"]
