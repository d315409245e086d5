"""Tool calls and reasoning, however the stream is cut."""

import itertools
import json

import llguidance
import pytest
from tokenizers import AddedToken

from api.scripted_model import END_OF_TURN_ID
from api.text_fixtures import byte_level_folder, sentencepiece_tokenizer
from support.server import MODEL, Server
from trtstack.serve.reasoning import ReasoningParser
from trtstack.serve.tool_calls import ToolCallParser
from trtstack.serve.tool_conventions import CONVENTIONS, call_grammar, detect_convention
from trtstack.text import Tokenizer

TRICKY = r'{"text": "}\"</tool_call> 聪\\", "more": [{"a": 1}]}'
F = f'{{"name": "f", "arguments": {TRICKY}}}'
G = '{"name": "g", "arguments": {}}'
BOTH = [("f", TRICKY), ("g", "{}")]


def cuts(text):
    """Whole, in two at every place, and in pieces of every size."""
    yield from ([text[:at], text[at:]] for at in range(len(text) + 1))
    for size in range(1, len(text)):
        yield [text[at : at + size] for at in range(0, len(text), size)]


def parse_calls(convention, pieces):
    parser = ToolCallParser(CONVENTIONS[convention], {"f", "g"})
    results = [*map(parser.push, pieces), parser.push("", last=True)]
    calls = []
    for delta in itertools.chain.from_iterable(deltas for _, deltas in results):
        if delta.name is not None:
            calls.append((delta.name, ""))
        assert delta.index == len(calls) - 1
        calls[-1] = (calls[-1][0], calls[-1][1] + delta.arguments)
    return "".join(content for content, _ in results), calls


@pytest.mark.parametrize(
    ("convention", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", BOTH),
        ("hermes", f"Let me see.\n\n<tool_call>{G}</tool_call>", "Let me see.", BOTH[1:]),
        ("hermes", f"a <<tool_call>{G}</tool_call> b", "a <b", BOTH[1:]),
        ("hermes", f"<tool_call>{G}", "", BOTH[1:]),
        ("hermes", '<tool_call>{"arguments": {"a":1}, "name": "f"}', "", [("f", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", BOTH[1:]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ', "", [("f", '{"a": ')]),
        ("llama3_json", f"{F}; {G}".replace("arguments", "parameters"), "", BOTH),
        ("llama3_json", f"<|python_tag|>{G}", "", BOTH[1:]),
        ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', "", BOTH[1:]),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        ("mistral", f'Sure.[TOOL_CALLS][{G[:-1]}, "id": "abc"}}]', "Sure.", BOTH[1:]),
        ("mistral", f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}", "", BOTH),
    ],
)
def test_calls(convention, text, content, calls):
    for pieces in cuts(text):
        assert parse_calls(convention, pieces) == (content, calls)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize(
    "text",
    [
        " 1 < 2 [TOOL <tool_ \n",
        '{"name": "Ada", "arguments": {}} is her record',
        f"Write {G} to call it",
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": ["f"]}</tool_call> [TOOL_CALLS] [{broken}] <|python_tag|>print(1)',
        '[TOOL_CALLS]nothing <tool_call>{"name": "f',
    ],
)
def test_what_is_no_call_stays_content(convention, text):
    for pieces in cuts(text):
        assert parse_calls(convention, pieces) == (text, [])


def test_arguments_are_passed_on_as_they_come():
    parser = ToolCallParser(CONVENTIONS["hermes"], {"f"})
    [first] = parser.push('<tool_call>{"name": "f", "arguments": {"a')[1]
    [second] = parser.push('": 1')[1]
    assert (first.name, first.arguments, second.name, second.arguments) == (
        "f",
        '{"a',
        None,
        '": 1',
    )


@pytest.mark.parametrize(
    ("opened", "text", "expected"),
    [
        (False, "\n<think>\na < b\n\nso </t\n</think>\n\nYes. \n", ("a < b\n\nso </t", "Yes. \n")),
        (False, "<think>\n\n</think>\n\nYes", ("", "Yes")),
        (False, " Use <think>x</think>", ("", " Use <think>x</think>")),
        (False, " <thin", ("", " <thin")),
        (False, "<think>cut off </thi", ("cut off </thi", "")),
        (True, "Hmm.<</think>A </think>", ("Hmm.<", "A </think>")),
    ],
)
def test_reasoning(opened, text, expected):
    for pieces in cuts(text):
        parser = ReasoningParser(opened=opened)
        results = [*map(parser.push, pieces), parser.push("", last=True)]
        assert tuple(map("".join, zip(*results, strict=True))) == expected


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("within <tool_call></tool_call> tags", "hermes"),
        ("<tool_call><function=name>", None),
        ('<|start_header_id|> {"name": ..., "parameters": ...}', "llama3_json"),
        ("{{ '[TOOL_CALLS] [' }}", "mistral"),
        ("{{ messages }}", None),
    ],
)
def test_the_template_shows_the_convention(template, name):
    assert detect_convention(template) == CONVENTIONS.get(name)


@pytest.fixture(scope="module", params=["as text", "as tokens"])
def marker_tokenizers(request, tmp_path_factory):
    """Ours and llguidance's, with the markers spelled in either way."""
    import tokenizers

    saved = tokenizers.Tokenizer.from_file(str(byte_level_folder() / "tokenizer.json"))
    if request.param == "as tokens":
        saved.add_tokens(["<tool_call>", "</tool_call>"])
        saved.add_special_tokens(["[TOOL_CALLS]"])
    folder = tmp_path_factory.mktemp("markers")
    saved.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder), llguidance.LLTokenizer(saved.to_str(), eos_token=2)


@pytest.mark.parametrize(
    ("name", "one", "two"),
    [
        ("hermes", "<tool_call>\n@\n</tool_call>", "<tool_call>\n@\n</tool_call>\n" * 2),
        ("llama3_json", "@", "@; @"),
        ("mistral", "[TOOL_CALLS][@]", "[TOOL_CALLS][@, @]"),
    ],
)
def test_grammars_allow_what_the_parser_reads(marker_tokenizers, name, one, two):
    ours, theirs = marker_tokenizers
    convention = CONVENTIONS[name]
    schema = {"properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}

    def allows(text, value=1, **options):
        grammar = call_grammar(convention, ours, {"g": None, "f": schema}, **options)
        matcher = llguidance.LLMatcher(theirs, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        call = json.dumps({"name": "f", convention.arguments_key: {"a": value}})
        tokens = ours.encode(text.strip().replace("@", call))
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    assert allows(one, several=False) and allows(two, several=True)
    assert not allows(two, several=False)
    assert not allows(one, "text", several=False)
    assert not allows("Hello", several=True)
    free = {"several": True, "or_text": True}
    assert allows("Hello", **free) and allows(two, **free)
    assert not allows(one, "text", **free)
    either = {"several": True, "or_json": {"type": "integer"}}
    assert allows("42", **either) and allows(one, **either)
    assert not allows("Hello", **either)


def test_a_model_that_reasons_and_then_calls_a_tool(engine_with_script, tmp_path):
    """Its markers are special tokens, which the text would otherwise lack."""
    pieces = ["<think>", "Hmm", "</think>", "Sure!", "[TOOL_CALLS]", f"[{G}, {F}]"]
    tokenizer = sentencepiece_tokenizer()
    for index, piece in enumerate(pieces):
        tokenizer.add_tokens([AddedToken(piece, special=index in (0, 2, 4), normalized=False)])
    script = [*map(tokenizer.token_to_id, pieces), END_OF_TURN_ID]
    template = tmp_path / "template.jinja"
    source = "{# [TOOL_CALLS] #}{{ tools[0].function.name }}{{ '<think>' if opened }}\n"
    template.write_text(source, "utf-8-sig", newline="\r\n")
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    options = {"model": MODEL, "messages": [{"role": "user", "content": "a"}], "tools": tools}
    options["temperature"] = 0

    engine = engine_with_script(script=script, tokenizer=tokenizer)
    with Server(engine, "--chat-template", template) as server, server.client() as client:
        create = client.chat.completions.create
        whole = create(**options)
        opened = create(**options, extra_body={"chat_template_kwargs": {"opened": True}})
        single = create(**options, parallel_tool_calls=False)
        deltas = [chunk.choices[0].delta for chunk in create(**options, stream=True)]

    assert opened.usage.prompt_tokens == whole.usage.prompt_tokens + 1
    for [choice] in (whole.choices, opened.choices):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Hmm", "Sure!")
        assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == BOTH[::-1]
        assert choice.finish_reason == "tool_calls"
    assert len(single.choices[0].message.tool_calls) == 1
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hmm"
    streamed = [call for delta in deltas for call in delta.tool_calls or ()]
    assert [(call.index, call.function.name) for call in streamed] == [(0, "g"), (1, "f")]
