"""Each family's calls and reasoning, from tokens, and under llguidance's own matcher.

The samples are what the families' published chat templates write for CALLS.
"""

import dataclasses
import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest

from conversation.test_parser import parse
from support.marks import slow_but
from trtstack import StructuredOutputsParams
from trtstack.conversation import (
    CONVENTIONS,
    REASONING_TAGS,
    ChatFormat,
    Kind,
    OutputReader,
    TextOptions,
    Turn,
    bind,
)
from trtstack.conversation.parser import TurnParser
from trtstack.conversation.tools import choose_tools
from trtstack_builder.checkpoint.own_templates import own_template


def wide(text):
    """DeepSeek's spelling."""
    return text.replace("!", "\uff5c").replace("~", "\u2581")


INNER = {"type": "object", "properties": {"k": {"type": "array", "items": {"type": "string"}}}}
PROPERTIES = {"n": {"type": "integer"}, "o": {"$ref": "#/$defs/inner"}, "s": {"type": "string"}}
SCHEMA = {"properties": PROPERTIES, "required": ["n"], "$defs": {"inner": INNER}}
TOOLS = [{"name": "f", "parameters": SCHEMA}, {"name": "f_2"}]
CALLS = [("f", {"n": 3, "o": {"k": ["x"]}, "s": "12"}), ("f_2", {})]
JSON = json.dumps(CALLS[0][1])
DSML = wide(
    '<!DSML!BLOCK>\n<!DSML!invoke name="f">\n'
    '<!DSML!parameter name="n" string="false">3</!DSML!parameter>\n'
    '<!DSML!parameter name="o" string="false">{"k": ["x"]}</!DSML!parameter>\n'
    '<!DSML!parameter name="s" string="true">12</!DSML!parameter>\n</!DSML!invoke>\n'
    '<!DSML!invoke name="f_2">\n</!DSML!invoke>\n</!DSML!BLOCK>'
)
GLM = (
    "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>3</arg_value>\n<arg_key>o</arg_key>\n"
    '<arg_value>{"k": ["x"]}</arg_value>\n<arg_key>s</arg_key>\n<arg_value>12</arg_value>\n'
    "</tool_call>\n<tool_call>f_2\n</tool_call>"
)
SAMPLES = {
    "deepseek_v3": wide(
        f"<!tool~calls~begin!><!tool~call~begin!>function<!tool~sep!>f\n```json\n{JSON}\n```"
        "<!tool~call~end!>\n<!tool~call~begin!>function<!tool~sep!>f_2\n```json\n{}\n```"
        "<!tool~call~end!><!tool~calls~end!>"
    ),
    "deepseek_v31": wide(
        f"<!tool~calls~begin!><!tool~call~begin!>f<!tool~sep!>{JSON}<!tool~call~end!>"
        "<!tool~call~begin!>f_2<!tool~sep!>{}<!tool~call~end!><!tool~calls~end!>"
    ),
    "deepseek_v32": DSML.replace("BLOCK", "function_calls"),
    "deepseek_v4": DSML.replace("BLOCK", "tool_calls"),
    "gemma4": '<|tool_call>call:f{n:3,o:{k:[<|"|>x<|"|>]},s:<|"|>12<|"|>}<tool_call|>'
    "<|tool_call>call:f_2{}<tool_call|>",
    "glm45": GLM,
    "glm47": GLM.replace("\n", ""),
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_call_begin|>functions.f_2:1"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "lfm2": '<|tool_call_start|>[f(n=3, o={"k": ["x"]}, s="12"), f_2()]<|tool_call_end|>',
    "llama4_json": f'{{"name": "f", "parameters": {JSON}}}{{"name": "f_2", "parameters": {{}}}}',
    "llama4_pythonic": '[f(n=3, o={"k": ["x"]}, s="12"), f_2()]',
    "minimax_m2": '<minimax:tool_call>\n<invoke name="f">\n<parameter name="n">3</parameter>\n'
    '<parameter name="o">{"k": ["x"]}</parameter>\n<parameter name="s">12</parameter>\n</invoke>\n'
    '<invoke name="f_2">\n</invoke>\n</minimax:tool_call>',
    "mistral_v11": f"[TOOL_CALLS]f[ARGS]{JSON}[TOOL_CALLS]f_2[ARGS]{{}}",
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=n>\n3\n</parameter>\n<parameter=o>\n"
    '{"k": ["x"]}\n</parameter>\n<parameter=s>\n12\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=f_2>\n</function>\n</tool_call>",
}
SPECIAL = wide(
    "<!tool~calls~begin!> <!tool~calls~end!> <!tool~call~begin!> <!tool~call~end!> <!tool~sep!> "
    '!DSML! <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_calls_section_begin|> '
    "<|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> "
    "<|python_start|> <|python_end|> [TOOL_CALLS] [ARGS] [THINK] [/THINK] <|channel|> <|message|> "
    "<|start|> <|end|> <|constrain|> <|tool_call_start|>"
).split()
PLAIN = "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <minimax:tool_call>"
THOUGHT = "<|channel|>analysis<|message|>Hm, a < b.<|end|><|start|>assistant"
TO_F = f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}"
PREAMBLE = "<|channel|>commentary<|message|>So<|end|><|start|>assistant"


def turn_of(name, choice="auto", tools=TOOLS, **fields):
    if name == "harmony":
        fields |= {"reasoning": "not begun", "tags": REASONING_TAGS[name]}
    return Turn(tools=choose_tools(tools, choice, CONVENTIONS[name], several=True), **fields)


def tool_of(**properties):
    return [{"name": "f", "parameters": {"properties": properties}}]


def read(tokenizer, turn, tokens, *, streams=True):
    """The reasoning, the content and the calls, from one token at a time."""
    reader = OutputReader(tokenizer, [], TextOptions(turn=turn, partial_calls=streams))
    for token in tokens:
        reader.read([token])
    reader.finish(cut=False)
    parts, calls = reader.take_parts(), []
    for part in parts:
        calls += [[part.call.name, part.call.arguments]] if part.call else []
        if part.arguments:
            calls[-1][1] += part.arguments
    texts = ("".join(p.text for p in parts if p.kind is k) for k in (Kind.REASONING, Kind.TEXT))
    return *texts, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.fixture(scope="module")
def tokenizer(smol_tokenizer):
    return smol_tokenizer(tuple(PLAIN.split()), tuple(SPECIAL))


def matcher_maker(tokenizer, eos):
    theirs = llguidance.LLTokenizer(tokenizer.backend.to_str(), eos_token=eos)

    def make(turn, **answer):
        guide = StructuredOutputsParams(**answer).to_guided_decoding_params() if answer else None
        matcher = llguidance.LLMatcher(theirs, bind(turn, guide, tokenizer)[1].guide, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    return make


def walks(start, count=5):
    """Random outputs that a matcher allows."""
    draw = random.Random(0)
    for _ in range(count):
        matcher, tokens = start.deep_copy(), []
        while not matcher.is_accepting():
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0]
            tokens.append(int(draw.choice(allowed)))
            assert matcher.consume_token(tokens[-1]) and len(tokens) < 1000
        yield tokens


@pytest.fixture(scope="module")
def matcher_for(tokenizer):
    return matcher_maker(tokenizer, eos=2)


@pytest.fixture(scope="module")
def allows(tokenizer, matcher_for):
    def allows(text, turn, **answer):
        matcher, tokens = matcher_for(turn, **answer), tokenizer.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return allows


@pytest.mark.parametrize("name", SAMPLES)
def test_calls_are_written_read_and_enforced_as_published(tokenizer, allows, name):
    sample, turn = SAMPLES[name], turn_of(name)
    assert CONVENTIONS[name].write(CALLS) == sample
    lead = "" if CONVENTIONS[name].bare else "Well."
    for streams in (False, True):
        tokens = tokenizer.encode(f"{lead}\n\n{sample}")
        assert read(tokenizer, turn, tokens, streams=streams) == ("", lead, CALLS)

    forced = turn_of(name, "required")
    held = turn_of(name, tools=[TOOLS[0] | {"strict": True}, TOOLS[1]])
    assert allows(sample, forced) and allows(lead + sample, held) and allows("a < b", held)
    assert not allows("Hello", forced)
    for bad in ({"n": "text"}, {"s": "no n"}, {"n": 1, "o": {"k": [1]}}):
        written = CONVENTIONS[name].write([("f", bad)])
        assert not allows(written, forced) and not allows(written, held)


@pytest.mark.parametrize("name", ["gemma4", "llama4_pythonic", "qwen3_coder", "deepseek_v4"])
def test_any_text_is_a_string_however_the_stream_is_cut(name):
    given = {"s": ' "聪"\\n\n</p <|\'\n', "o": {"k": ["</parameter>"]}, "new": [1.5, None]}
    written = CONVENTIONS[name].write([("f", given)])
    [(_, arguments)] = parse(turn_of(name), written, partial_calls=True)[2]
    assert json.loads(arguments) == given


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": "string", "pattern": "^[0-9]+$"}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({}, "1e999", "1e999"),
    ],
)
def test_the_schema_types_a_bare_value(schema, text, value):
    written = CONVENTIONS["glm47"].write([("f", {"a": text})])
    [(_, arguments)] = parse(turn_of("glm47", tools=tool_of(a=schema)), written)[2]
    assert json.loads(arguments) == {"a": value}


def test_python_literals():
    assert parse(turn_of("llama4_json"), "[f(n=1 + 1)]") == ("", "[f(n=1 + 1)]", [])
    text = r"""[f(s='it\'s\x41\u00e9\d', n=-1, o={'k': [True, None,]})]"""
    [(_, arguments)] = parse(turn_of("llama4_json"), text)[2]
    assert json.loads(arguments) == {"s": "it'sAé\\d", "n": -1, "o": {"k": [True, None]}}


def test_python_spells_its_own_constants(allows):
    tools = tool_of(a={"type": "boolean"}, b={"type": ["integer", "null"]})
    turn = turn_of("llama4_pythonic", "required", tools)
    assert CONVENTIONS["llama4_pythonic"].write([("f", {"a": True})]) == "[f(a=True)]"
    assert allows("[f(a=True, b=None)]", turn) and allows("[f(a=False, b=1)]", turn)
    assert not allows("[f(a=None)]", turn) and not allows("[f(b=True)]", turn)


def test_llama4s_calls_may_follow_its_tags(tokenizer):
    tokens = tokenizer.encode(f"<|python_start|>So<|python_end|>{SAMPLES['llama4_json']}")
    assert read(tokenizer, turn_of("llama4_json"), tokens) == ("", "So", CALLS)


def test_a_string_streams_before_it_ends():
    parser = TurnParser(turn_of("qwen3_coder"), partial_calls=True)
    first = parser.push("<tool_call>\n<function=f>\n<parameter=s>\nOne")
    second = parser.push(' "two"')
    assert [first[-1].arguments, second[-1].arguments] == ['{"s": "One', r" \"two\""]


def test_an_unfinished_call_is_text_unless_it_was_cut():
    text = "<tool_call>f<arg_key>s</arg_key><arg_value>One</arg_v"
    assert parse(turn_of("glm47"), text) == ("", text, [])
    assert parse(turn_of("glm47"), text, cut=True) == ("", "", [("f", '{"s": "One</arg_v')])
    bad = "<tool_call>f<arg_key>n</arg_key>1</tool_call>"
    assert parse(turn_of("glm47"), f"{bad}<tool_call>f_2</tool_call>") == ("", bad, [("f_2", "{}")])


@pytest.mark.parametrize("name", slow_but([*SAMPLES, "harmony"], "gemma4", "qwen3_coder"))
def test_whatever_the_grammar_allows_is_a_valid_call(tokenizer, matcher_for, name):
    short = {"type": "string", "maxLength": 3}
    properties = {
        "a": {"enum": ["1", "x y"]},
        "b": {"anyOf": [short | {"minLength": 1}, {"type": "null"}]},
        "c": {"type": "string", "pattern": "^[a-c]{2}$"},
        "d": {"type": "object", "properties": {"e": short}, "additionalProperties": False},
        "g": {"type": ["boolean", "null"]},
    }
    schema = {"properties": properties, "required": ["b"], "additionalProperties": False}
    tools = [{"name": "f", "parameters": schema, "strict": True}]
    turn = turn_of(name, {"type": "function", "name": "f"}, tools)
    turn = dataclasses.replace(turn, reasoning=None)
    for tokens in walks(matcher_for(turn)):
        _, content, [(_, arguments)] = read(tokenizer, turn, tokens)
        assert not content
        jsonschema.validate(arguments, schema)


def test_a_strict_schema_that_spans_arguments_is_refused(allows):
    tools = [{"name": "f", "strict": True, "parameters": {"anyOf": [SCHEMA, {}]} | SCHEMA}]
    with pytest.raises(ValueError, match=r"strict tool f .*anyOf"):
        allows("", turn_of("glm45", tools=tools))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}<|channel|>final<|message|> Yes <", ("Hm, a < b.", " Yes <", [])),
        (THOUGHT + TO_F, ("Hm, a < b.", "", CALLS[:1])),
        (" to=functions.f_2<|channel|>commentary json<|message|>{}", ("", "", CALLS[1:])),
        (PREAMBLE + TO_F, ("", "So", CALLS[:1])),
        ("<|channel|>commentary to=functions.other<|message|>{}", ("", "{}", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        ("<|channel|>analy", ("", "", [])),
    ],
)
def test_harmony_is_read_by_channel(tokenizer, text, expected):
    assert read(tokenizer, turn_of("harmony"), tokenizer.encode(text)) == expected


def test_harmony_under_a_grammar(allows):
    final, forced = "<|channel|>final<|message|>", turn_of("harmony", "required")
    assert allows(THOUGHT + TO_F, forced) and allows(TO_F, forced)
    assert not allows(f"{THOUGHT}{final}No", forced)
    number = {"turn": turn_of("harmony", "none"), "json": {"type": "integer"}}
    assert allows(f"{THOUGHT}{final}42", **number) and not allows(f"{final}No", **number)
    assert not allows("42", **number)


@pytest.mark.parametrize(
    ("name", "thought"),
    [("gemma4", "<|channel>thought\nHm\n<channel|>"), ("mistral", "[THINK]Hm[/THINK]")],
)
def test_other_tags_of_reasoning(tokenizer, allows, name, thought):
    turn = Turn(reasoning="not begun", tags=REASONING_TAGS[name])
    assert read(tokenizer, turn, tokenizer.encode(f"{thought}42")) == ("Hm", "42", [])
    assert allows(f"{thought}42", turn, json={"type": "integer"})
    assert not allows(f"{thought}No", turn, json={"type": "integer"})


def history(**turn):
    calls = [{"id": name, "function": {"name": name, "arguments": given}} for name, given in CALLS]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name, _ in CALLS]
    question = {"role": "user", "content": "Why?"}
    return [question, {"role": "assistant", "tool_calls": calls, **turn}, *reversed(results)]


def test_kimi_is_shown_the_ids_that_it_writes(tokenizer):
    template = (
        "{{ tools }}<|tool_calls_section_begin|>{% for m in messages %}{{ m.tool_call_id }};"
        "{% for call in m.tool_calls %}{{ call.id }},{% endfor %}{% endfor %}"
    )
    text = ChatFormat(tokenizer, chat_template=template).prompt(history(), tools=TOOLS).text
    assert text.endswith("functions.f:0,functions.f_2:1,functions.f_2:1;functions.f:0;")


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_a_family_that_publishes_no_template_gets_ours(tokenizer, name):
    [template] = own_template(name).values()
    chat = ChatFormat(tokenizer, chat_template=template)
    prompt = chat.prompt(history(reasoning="Hm"), tools=TOOLS, reasoning_effort="high")
    assert wide(f"<!User!>Why?<!Assistant!><think>Hm</think>\n\n{SAMPLES[name]}") in prompt.text
    assert prompt.turn.tools.convention is CONVENTIONS[name] and prompt.turn.reasoning == "open"
