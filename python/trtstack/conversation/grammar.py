"""The grammar of a whole turn: free reasoning, then calls or an answer in its format."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from trtstack.conversation.arguments_grammar import ArgumentsGrammar
from trtstack.conversation.closed_schemas import closed
from trtstack.conversation.lark import Lark, json_rule
from trtstack.conversation.parser import TurnParser
from trtstack.conversation.schemas import grammar_error, llguidance, schema_as_hint, schema_error
from trtstack.conversation.tools import ToolUse
from trtstack.conversation.turn import Turn
from trtstack.executor import MAX_GUIDE_BYTES, GuidedDecodingParams
from trtstack.executor.guided_decoding import as_lark
from trtstack.text import Tokenizer

_GuideType = GuidedDecodingParams.GuideType
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_FINAL_CHANNEL = "<|channel|>final<|message|>"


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
    if not turn.markers:
        return turn, answer
    grammar = _TurnGrammar(turn, tokenizer).text(answer, is_reasoning=is_reasoning)
    return turn, GuidedDecodingParams(_GuideType.EBNF_GRAMMAR, grammar)


class _TurnGrammar:
    def __init__(self, turn: Turn, tokenizer: Tokenizer) -> None:
        self._turn = turn
        self._lark = Lark(tokenizer, turn.markers)
        self._calls = self._calls_behind_marker(turn.tools) if turn.tools else ""

    def text(self, answer: GuidedDecodingParams | None, *, is_reasoning: bool) -> str:
        turn, tools, lark = self._turn, self._turn.tools, self._lark
        choices = []
        if tools:
            marker = lark.up_to("", tools.convention.marker)
            choices.append(f"{marker}{'?' if tools.convention.bare else ''} {self._calls}")
        if not (tools and tools.forced):
            choices.append(self._answer(answer))
        start = lark.one_of(*choices)
        if turn.reasoning and turn.has_channels:
            thought = lark.up_to(f"{lark.without(['<|end|>'])}?", turn.tags.closing)
            start = f"({lark.literal(turn.tags.opening)} {thought})? {start}"
        elif turn.reasoning:
            is_free = answer is None and tools is not None and not tools.forced
            start = self._after_reasoning(start, is_open=is_reasoning, is_free=is_free)
        return lark.text(start)

    def _after_reasoning(self, body: str, *, is_open: bool, is_free: bool) -> str:
        """`is_free`: `body` may be any text, so white space may come first."""
        lark, tags, tools = self._lark, self._turn.tags, self._turn.tools
        markers = [tools.convention.marker] if tools else []
        thought = f"{lark.without([tags.closing, *markers])}?"
        reasoning = lark.one_of(
            f"{lark.up_to(thought, tags.closing)} /\\n\\n?/? {body}",
            *(f"{lark.up_to(thought, marker)} {self._calls}" for marker in markers),
        )
        if tools and lark.is_token(markers[0]) and tools.convention.opens_with_a_bracket:
            # A thought may speak of the marker. To force a call there would make one too many.
            reasoning = lark.rule(f"({lark.up_to(thought, markers[0])} / [a-z]/)* {reasoning}")
        if not is_open:
            opening = lark.up_to(r"/\s+/?" if is_free else "", tags.opening)
            return f"{opening} {reasoning} | {body}"
        may_repeat = lark.has_token(tags.opening)
        return f"({lark.literal(tags.opening)})? {reasoning}" if may_repeat else reasoning

    def _answer(self, guide: GuidedDecodingParams | None) -> str:
        turn, lark = self._turn, self._lark
        if not turn.has_channels:
            return self._text_then_calls() if guide is None else lark.rule(_format_rule(guide))
        text = f"{lark.without(['<|end|>'])}?" if guide is None else lark.rule(_format_rule(guide))
        return text if turn.begun else f"{lark.literal(_FINAL_CHANNEL)} {text}"

    def _text_then_calls(self) -> str:
        assert self._turn.tools is not None  # with neither tools nor a format, there is no grammar
        lark, convention = self._lark, self._turn.tools.convention
        starts = [self._turn.tags.opening]
        if convention.bare:
            starts += [each.before or "{" for each in (convention, *convention.also)]
        tags = [convention.marker, *filter(None, [convention.alias])]
        text = f"{lark.without(tags, starts=starts)}?"
        return f"{text} | {lark.one_of(*(lark.up_to(text, tag) for tag in tags))} {self._calls}"

    def _calls_behind_marker(self, tools: ToolUse) -> str:
        lark, convention = self._lark, tools.convention
        calls = []
        for name, schema in _argument_schemas(tools).items():
            is_strict = bool(tools.functions[name].get("strict"))
            arguments = ArgumentsGrammar(lark, name, schema, strict=is_strict)
            before, after = map(lark.literal, convention.head_of(name))
            head = f"{before} /[0-9]{{1,6}}/ {after}" if after else before
            calls.append(f"{head} {arguments.rule(convention.notation)}")
        call = lark.rule(f"{lark.one_of(*calls)} {lark.literal(convention.tail)}")
        several = tools.several and not self._turn.has_channels
        if several and convention.separator is not None:
            call = f"{call} ({lark.literal(convention.separator)} {call})*"
        closing = lark.literal(convention.closing)
        group = lark.rule(
            f"{lark.literal(convention.before)} {call} {lark.literal(convention.after)} "
            + (f"({closing})?" if closing and convention.bare else closing)
        )
        if not several or convention.separator is not None:
            return group
        again = f"{lark.literal(convention.glue)} {lark.literal(convention.marker)}"
        return lark.rule(f"{group} ({again} {group})*")


def _format_rule(guide: GuidedDecodingParams) -> str:
    if len((guide.guide or "").encode()) > MAX_GUIDE_BYTES:
        raise ValueError(f"the schema or grammar is over the limit of {MAX_GUIDE_BYTES} bytes")
    if guide.guide is None:
        return json_rule({"type": "object"})
    if guide.guide_type is _GuideType.JSON_SCHEMA:
        return json_rule(_checked("the schema", _load(guide.guide)))
    if guide.guide_type is _GuideType.REGEX:
        grammar = f"start: /{llguidance().regex_to_lark(guide.guide, '')}/"
    else:
        grammar = as_lark(guide.guide)
    if error := grammar_error(grammar):
        raise ValueError(f"the regex or grammar cannot be compiled: {error}")
    return f"%lark {{\n{grammar}\n}}"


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
        size = len(json_rule(schema))
        schemas[name] = schema if function.get("strict") or size <= room else {"type": "object"}
        room -= len(json_rule(schemas[name]))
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
