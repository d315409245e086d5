"""The grammar of a whole turn: free reasoning, then calls or an answer in its format."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from trtstack.conversation.closed_schemas import closed
from trtstack.conversation.conventions import END_THINK, THINK
from trtstack.conversation.parser import TurnParser
from trtstack.conversation.schemas import grammar_error, llguidance, schema_as_hint, schema_error
from trtstack.conversation.tools import ToolUse
from trtstack.conversation.turn import Turn
from trtstack.executor import MAX_GUIDE_BYTES, GuidedDecodingParams
from trtstack.executor.guided_decoding import as_lark
from trtstack.text import Tokenizer

_GuideType = GuidedDecodingParams.GuideType
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# As models write JSON. Free white space would let a weak one pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def bind(
    turn: Turn, answer: GuidedDecodingParams | None, tokenizer: Tokenizer
) -> tuple[Turn, GuidedDecodingParams | None]:
    """Returns the turn to parse and the guide to follow. `answer` is the format of its text."""
    tools = turn.tools
    if tools and not tools.held and not (answer and tools.beside_format):
        tools = None
    if tools is None and answer is None:
        return turn, None
    is_reasoning = turn.reasoning is not None and TurnParser(turn).is_reasoning
    may_reason = turn.reasoning == "not begun" and not turn.begun.strip()
    if not (is_reasoning or may_reason):  # what looks like a tag is then the answer's own
        turn = dataclasses.replace(turn, reasoning=None)
    turn = dataclasses.replace(turn, tools=tools, bound=answer is not None)
    if tools is None and turn.reasoning is None:
        return turn, answer

    lark = _Lark(tokenizer, tools)
    if tools is None:
        choices = [lark.answer(answer)]
    elif tools.forced:
        choices = [lark.calls(tools)]
    else:
        choices = [lark.calls(tools), lark.answer(answer)]
    start = lark.rule("body", " | ".join(choices))
    if turn.reasoning is not None:
        is_free = answer is None and tools is not None and not tools.forced
        start = lark.after_reasoning(start, is_open=is_reasoning, is_free=is_free)
    text = "\n".join([f"start: {start}", *lark.rules.values()])
    return turn, GuidedDecodingParams(_GuideType.EBNF_GRAMMAR, text)


class _Lark:
    """Each method adds the rules that it needs, and returns an expression."""

    def __init__(self, tokenizer: Tokenizer, tools: ToolUse | None) -> None:
        self.rules: dict[str, str] = {}
        self._tokenizer = tokenizer
        # The parser reads text, so free text must not spell a tag that the grammar did not see.
        self._marker = tools.convention.marker if tools else None
        self._alias = tools.convention.alias if tools else ""
        self._is_bare = tools is not None and tools.convention.bare

    def rule(self, name: str, body: str, options: str = "") -> str:
        self.rules[name] = f"{name}{options}: {body}"
        return name

    def after_reasoning(self, body: str, *, is_open: bool, is_free: bool) -> str:
        """`is_free`: `body` may be any text, so white space may come first."""
        tags = [END_THINK, *filter(None, [self._marker])]
        thought = self.rule("THOUGHT", f"/(?s:.+)/ & ~/(?s:.*)({_any_of(tags)})(?s:.*)/")
        ends = [f"{self._up_to('closed', thought, END_THINK)} /\\n\\n?/? {body}"]
        if self._marker:
            ends.append(f"{self._up_to('unclosed', thought, self._marker)} calls")
        reasoning = self.rule("reasoning", " | ".join(ends))
        if not is_open:
            opening = self._up_to("opening", r"/\s+/" if is_free else "", THINK)
            return f"{opening} {reasoning} | {body}"
        return f"{self._literal(THINK)}? {reasoning}" if self._is_token(THINK) else reasoning

    def answer(self, guide: GuidedDecodingParams | None) -> str:
        if guide is None:
            return self._text_then_calls()
        if len((guide.guide or "").encode()) > MAX_GUIDE_BYTES:
            raise ValueError(f"the schema or grammar is over the limit of {MAX_GUIDE_BYTES} bytes")
        if guide.guide is None:
            return self.rule("answer", _json_rule({"type": "object"}))
        if guide.guide_type is _GuideType.JSON_SCHEMA:
            return self.rule("answer", _json_rule(_checked("the schema", _load(guide.guide))))
        if guide.guide_type is _GuideType.REGEX:
            grammar = f"start: /{llguidance().regex_to_lark(guide.guide, '')}/"
        else:
            grammar = as_lark(guide.guide)
        if error := grammar_error(grammar):
            raise ValueError(f"the regex or grammar cannot be compiled: {error}")
        return self.rule("answer", f"%lark {{\n{grammar}\n}}")

    def calls(self, tools: ToolUse) -> str:
        convention = tools.convention
        marker = self._literal(convention.marker)
        more_calls = more_groups = ""
        if tools.several and convention.separator is not None:
            more_calls = f"({self._literal(convention.separator)} call)*"
        elif tools.several:
            more_groups = f'("\\n" {marker} group)*'
        before, after, closing = map(
            self._literal, (convention.before, convention.after, convention.closing)
        )
        self.rule("calls", f"group {more_groups}")
        self.rule("group", f"{before} call {more_calls} {after} {closing}")
        names = []
        for index, (name, schema) in enumerate(_argument_schemas(tools).items()):
            head = f'{{"name": {json.dumps(name)}, "{convention.arguments_key}": '
            arguments = self.rule(f"arguments_{index}", _json_rule(schema))
            names.append(self.rule(f"call_{index}", f'{json.dumps(head)} {arguments} "}}"'))
        self.rule("call", " | ".join(names))
        first = self._up_to("marker", "", convention.marker)
        return f"{first}? calls" if convention.bare else f"{first} calls"

    def _text_then_calls(self) -> str:
        assert self._marker is not None  # with neither tools nor a format, there is no grammar
        starts = _any_of([THINK, "{"] if self._is_bare else [THINK])
        tags = [self._marker, *filter(None, [self._alias])]
        excluded = f"~/(?s:.*)({_any_of(tags)})(?s:.*)/ & ~/\\s*({starts})(?s:.*)/"
        text = self.rule("TEXT", f"/(?s:.+)/ & {excluded}")
        leads = [self._up_to(f"lead_{index}", text, tag) for index, tag in enumerate(tags)]
        return f"{text}? | ({' | '.join(leads)}) calls"

    def _up_to(self, name: str, text: str, tag: str) -> str:
        """Lazy, or the lexer would run through the tag with any longer text that it may read."""
        options = "" if self._is_token(tag) else "[lazy]"
        return self.rule(name, f"{text and text + '?'} {self._literal(tag)}", options)

    def _is_token(self, text: str) -> bool:
        return text in self._tokenizer.added_ids and not text.isspace()

    def _literal(self, text: str) -> str:
        # A grammar's text never matches an added tag, which is what the model would write.
        if self._is_token(text):
            return f"<[{self._tokenizer.added_ids[text]}]>"
        return json.dumps(text) if text else ""


def _argument_schemas(tools: ToolUse) -> dict[str, Mapping[str, Any]]:
    """A strict tool's schema is enforced or refused. Any other's is a hint."""
    schemas: dict[str, Mapping[str, Any]] = {}
    room = MAX_GUIDE_BYTES * 3 // 4  # the rest is for the other rules
    strict_first = sorted(tools.functions.items(), key=lambda item: not item[1].get("strict"))
    for name, function in strict_first:
        given = function.get("parameters") or _NO_PARAMETERS
        if not isinstance(given, Mapping):
            raise ValueError(f"the parameters of the tool {name} must be a JSON Schema object")
        schema = {**given, "type": "object"}
        schema = closed(schema) if tools.forced else schema
        if function.get("strict"):
            schema = _checked(f"the schema of the strict tool {name}", schema)
        else:
            schema = schema_as_hint(schema) | {"type": "object"}
        size = len(_json_rule(schema))
        schemas[name] = schema if function.get("strict") or size <= room else {"type": "object"}
        room -= len(_json_rule(schemas[name]))
    return schemas


def _load(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None
    if schema is not True and not isinstance(schema, dict):
        raise ValueError("the schema must be a JSON object")
    return {} if schema is True else schema


def _checked(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Compiled alone, so that an error quotes the caller's schema and not our grammar."""
    if (size := len(json.dumps(schema))) > MAX_GUIDE_BYTES:
        raise ValueError(f"{name} has {size} characters, but the limit is {MAX_GUIDE_BYTES}")
    if not isinstance(schema.get("x-guidance", {}), dict):
        raise ValueError(f"the x-guidance of {name} must be an object")
    if error := schema_error(schema):
        raise ValueError(f"{name} cannot be enforced: {error}")
    return schema


def _json_rule(schema: Mapping[str, Any]) -> str:
    own = schema.get("x-guidance", {})
    options = own if own.keys() & {*_LAYOUT, "whitespace_pattern"} else _LAYOUT | own
    return f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}"


def _any_of(tags: list[str]) -> str:
    return "|".join(re.sub(r"[^\w<>]", lambda c: rf"\x{ord(c[0]):02x}", tag) for tag in tags)
