"""The grammar of a turn, judged by llguidance's own matcher."""

import dataclasses
import datetime
import decimal
import json
import pathlib
import re
from typing import Annotated, Literal

import llguidance
import pydantic
import pytest

from trtstack import StructuredOutputsParams
from trtstack.conversation import CONVENTIONS, Turn, bind
from trtstack.conversation.tools import choose_tools

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
NUMBER = {"properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


@pytest.fixture(scope="module", params=["as text", "as tokens"])
def allows(request, smol_tokenizer):
    as_tokens = request.param == "as tokens"
    ours = (
        smol_tokenizer(TAGS, ("[TOOL_CALLS]", "<|tool_call|>")) if as_tokens else smol_tokenizer()
    )
    theirs = llguidance.LLTokenizer(ours.backend.to_str(), eos_token=2)

    def allows(text, turn, **answer):
        guide = StructuredOutputsParams(**answer).to_guided_decoding_params() if answer else None
        matcher = llguidance.LLMatcher(theirs, bind(turn, guide, ours)[1].guide, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        pieces = re.split(r"(?<!<)\|(?!>)", text)  # a bar cuts tokens apart, outside a tag
        tokens = [token for piece in pieces for token in ours.encode(piece)]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return allows


def turn_of(choice="required", convention="hermes", several=True, reasoning=None, **f):
    tools = [{"name": "g"}, {"name": "f", "parameters": NUMBER, **f}]
    use = choose_tools(tools, choice, CONVENTIONS[convention], several=several)
    return Turn(tools=use, reasoning=reasoning)


@pytest.mark.parametrize("name", ["granite", "hermes", "llama3_json", "mistral"])
def test_calls_are_as_their_convention_writes_them(allows, name):
    convention = CONVENTIONS[name]

    def written(*values):
        return convention.write([("f", {"a": value}) for value in values])

    one, two, bad = written(1), written(1, 2), written("text")
    single, several = turn_of("required", name, several=False), turn_of("required", name)
    assert allows(one, single) and allows(two, several)
    assert not (allows(two, single) or allows(bad, single) or allows("Hello", several))
    free = turn_of("auto", name, strict=True)
    assert allows("Hello", free) and allows(two, free) and not allows(bad, free)
    either = {"turn": turn_of("auto", name), "json": {"type": "integer"}}
    assert allows("42", **either) and allows(one, **either) and not allows("Hello", **either)


def test_a_call_behind_the_markers_alias_is_held_too(allows):
    call, free = (
        '<tool_call>[{"name": "f", "arguments": {"a": 1}}]',
        turn_of("auto", "granite", strict=True),
    )
    assert allows(call, free) and allows(f"Well. {call}", free)
    assert not allows(call.replace("1", '"text"'), free)


def test_only_allowed_tools_are_called(allows):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "f"}]}}
    assert allows(f"Well. {CALL}", turn_of(choice))
    assert not allows('<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>', turn_of(choice))


@pytest.mark.parametrize(
    ("answer", "good"),
    [
        ({"json": {"type": "integer"}}, "42"),
        ({"json_object": True}, '{"a": 1}'),
        ({"regex": r"a/\d+"}, "a/1"),
        ({"choice": ["yes", "no"]}, "no"),
        ({"grammar": 'root ::= "a" [0-9]+'}, "a12"),
        ({"grammar": 'start: body "}"\nbody: "a"  // a comment'}, "a}"),
    ],
)
def test_a_format_binds_after_the_reasoning(allows, answer, good):
    opened, unbegun = Turn(reasoning="open"), Turn(reasoning="not begun")
    assert allows(f"a < b\n\n{{</think>\n\n{good}", opened, **answer)
    assert allows(f"<think>Hm</think>{good}", unbegun, **answer) and allows(good, unbegun, **answer)
    assert allows(f" so</think>{good}", dataclasses.replace(unbegun, begun="<think>Hm"), **answer)
    for bad in ["Hm</think>Hello", "Hm", f"Hm</th|ink>Hello</think>{good}"]:
        assert not allows(bad, opened, **answer)
        assert not allows(f"<think>{bad}", unbegun, **answer)


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_strict_call_follows_reasoning_or_ends_it(allows, choice):
    turn = turn_of(choice, reasoning="not begun", strict=True)
    for before in ("", "<think>Hm</think>\n\n", "<think>Hm\n"):
        assert allows(before + CALL, turn)
        assert not allows(before + CALL.replace("1", '"x"'), turn)
    assert allows("<think>Hm</think>Hello", turn) == (choice == "auto")
    assert not allows("<think>Hm</think>" + CALL.replace("1", '"x"').replace("_", "|_", 1), turn)


def test_reasoning_may_speak_of_a_marker_that_is_a_token(allows, request):
    turn = turn_of(reasoning="not begun", strict=True)
    thought = "<think>It goes in <tool_call> tags, or <tool_call> ones.</think>\n\n"
    assert allows(thought + CALL, turn) == ("as tokens" in request.node.name)
    assert not allows(thought, turn)
    assert not allows("<think>Hm" + CALL.replace("\n", " ", 1).replace("1", '"x"') + thought, turn)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Everything(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(regex_engine="python-re")
    a: int
    tags: set[str]
    path: pathlib.Path
    price: decimal.Decimal
    when: datetime.datetime
    pair: tuple[int, str]
    counts: dict[Literal["x"], int]
    pattern: re.Pattern
    password: Annotated[str, pydantic.Field(pattern=r"^(?=.*\d).+$")]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    more: "Everything | None" = None


EVERYTHING = {"a": 1, "tags": ["t"], "path": "/", "price": "1.5", "when": "2024-01-01T00:00:00Z"}
EVERYTHING |= {"pair": [1, "b"], "counts": {"x": 1}, "pattern": "a", "password": "a1"}
EVERYTHING |= {"pet": {"kind": "dog"}}


@pytest.mark.parametrize(
    ("extra", "value"),
    [
        (None, None),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"k": 1}),
        ({"anyOf": [{"not": {}}, {"type": "string", "format": "cuid"}]}, "c"),
        ({"type": "array", "items": [{"type": "string"}], "additionalItems": False}, ["s"]),
        ({"patternProperties": {"^(?!x)": {}}, "additionalProperties": False}, {"k": 1}),
        ({"$ref": "https://example.com/other.json"}, 1),
        ({"$ref": "#/$defs/missing"}, 1),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": "no"}, 1),
    ],
)
def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(allows, extra, value):
    schema, arguments = Everything.model_json_schema(), EVERYTHING
    if extra is not None:
        schema = {"properties": {"a": {"type": "integer"}, "b": extra}}
        arguments = {"a": 1, "b": value}
    turn = turn_of(parameters=schema)
    assert allows(CALL.replace('{"a": 1}', json.dumps(arguments)), turn)
    assert not allows(CALL.replace('{"a": 1}', json.dumps(arguments | {"a": "x"})), turn)


def test_a_strict_schema_is_refused_by_name(allows):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(ValueError, match=r"strict tool f .*uniqueItems") as refusal:
        allows(CALL, turn_of(parameters=schema, strict=True))
    assert "%json" not in str(refusal.value)


A, B = {"properties": {"a": {"type": "integer"}}}, {"properties": {"b": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("parameters", "fits", "invented"),
    [
        (A, {"a": 1}, {"a": 1, "x": 2}),
        ({"properties": {}}, {}, {"x": 2}),
        (A | {"required": ["c"]}, {"a": 1, "c": 2}, {"c": 2, "x": 3}),
        ({"properties": {"in": {"items": A}}}, {"in": [{"a": 1}]}, {"in": [{"x": 1}]}),
        ({"properties": {"free": {"type": "object"}}}, {"free": {"x": 1}}, {"x": 1}),
        ({"anyOf": [A, B]}, {"b": 1}, {"x": 1}),
        ({"$defs": {"A": A}, "allOf": [{"$ref": "#/$defs/A"}, B]}, {"a": 1, "b": 2}, {"x": 1}),
        (A | {"additionalProperties": True}, {"a": 1, "x": 2}, None),
        (A | {"patternProperties": {"^x": {}}}, {"a": 1, "x": 2}, None),
    ],
)
def test_a_forced_call_invents_no_property(allows, parameters, fits, invented):
    def call(arguments):
        return CONVENTIONS["hermes"].write([("f", arguments)])

    turn = turn_of("required", parameters=parameters)
    assert allows(call(fits), turn)
    assert invented is None or not allows(call(invented), turn)
