"""/v1/messages, through Anthropic's official client."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from support.scripted_agent import ANSWER, BLANKS, REMARK, THOUGHT
from support.server import MODEL
from trtstack.serve.agents.messages.protocol import CountTokensRequest
from trtstack.serve.agents.messages.translation import to_chat

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": {"type": "object"}}
QUESTION = {"role": "user", "content": "Oslo?"}
PROMPT = {"model": MODEL, "messages": [QUESTION], "tools": [WEATHER]}
ASK = PROMPT | {"max_tokens": 200, "extra_body": {"temperature": 0}}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def messages(agent_server):
    with agent_server.anthropic("ann") as client:
        yield client.messages


def text(words):
    return {"type": "text", "text": words}


def next_turn(message):
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "20"}
    said = {"role": "assistant", "content": message.content}
    return {"messages": [QUESTION, said, {"role": "user", "content": [result]}]}


def test_a_tool_loop_with_thinking(messages):
    message = messages.create(**ASK, thinking=THINKING)
    Message.model_validate(message.to_dict())  # the client itself checks nothing
    thought, remark, call = message.content
    assert (thought.thinking, remark.text) == (THOUGHT, REMARK)
    assert (call.name, call.input, message.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")
    assert message.usage.output_tokens_details.thinking_tokens == 2

    answer = messages.create(**ASK | next_turn(message), thinking=THINKING)
    assert (answer.content[0].text, answer.stop_reason) == (ANSWER, "end_turn")
    usage = answer.usage
    counted = messages.count_tokens(**PROMPT | next_turn(message), thinking=THINKING).input_tokens
    assert 0 < usage.cache_read_input_tokens == counted - usage.input_tokens


def test_a_budget_is_taken_only_where_max_tokens_keeps_it(messages):
    assert messages.create(**ASK | {"max_tokens": 1025}, thinking=THINKING).content[0].thinking
    with pytest.raises(anthropic.BadRequestError, match="budget_tokens below max_tokens"):
        messages.create(**ASK | {"max_tokens": 1026}, thinking=THINKING)
    beyond_the_context = THINKING | {"budget_tokens": 4000}
    assert messages.create(**ASK | {"max_tokens": 8000}, thinking=beyond_the_context).content


def test_thinking_is_off_unless_it_is_asked_for(messages):
    message = messages.create(**ASK)
    assert [block.type for block in message.content] == ["text", "tool_use"]
    assert message.usage.output_tokens == 5


def test_a_stream_builds_the_same_message(messages):
    events = [event.to_dict() for event in messages.create(**ASK, thinking=THINKING, stream=True)]
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    whole = messages.create(**ASK, thinking=THINKING)
    with messages.stream(**ASK, thinking=THINKING) as stream:
        built = stream.get_final_message()
    built.content[-1].id = whole.content[-1].id
    assert [b.to_dict(exclude_none=True) for b in built.content] == whole.to_dict()["content"]
    assert (built.stop_reason, built.usage) == (whole.stop_reason, whole.usage)


def test_omitted_thinking_comes_back_in_its_signature(messages):
    shown = messages.create(**ASK, thinking=THINKING)
    with messages.stream(**ASK, thinking=THINKING | {"display": "omitted"}) as stream:
        omitted = stream.get_final_message()
    assert omitted.content[0].thinking == ""
    shown.content[-1].id = omitted.content[-1].id
    counts = [messages.count_tokens(**PROMPT | next_turn(each)) for each in (shown, omitted)]
    omitted.content[0].signature = "another server's"
    without = messages.count_tokens(**PROMPT | next_turn(omitted))
    assert counts[0] == counts[1] != without


def test_why_it_stopped(messages):
    stopped = messages.create(**ASK, stop_sequences=[" wo"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " wo")
    assert [block.text for block in stopped.content] == [" hello"]
    with messages.stream(**ASK | {"max_tokens": 3}) as stream:
        cut = stream.get_final_message()
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})

    def ask(letters):
        return {"messages": [{"role": "user", "content": "a" * letters}]}

    room = 2048 - messages.count_tokens(**PROMPT | ask(1)).input_tokens
    assert messages.create(**ASK | ask(room)).stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(**ASK | ask(room + 1))
    assert messages.count_tokens(**PROMPT | ask(room + 2)).input_tokens == 2049


def test_structured_output_and_a_forced_call(messages):
    class Sky(pydantic.BaseModel):
        sky: Literal["clear", "grey"]

    ask = ASK | {"extra_body": {"temperature": 0, "logit_bias": dict.fromkeys(BLANKS, -99)}}
    assert isinstance(messages.parse(**ask | {"tools": []}, output_format=Sky).parsed_output, Sky)
    tools = [WEATHER, {"name": "sky", "input_schema": Sky.model_json_schema()}]
    forced = messages.create(**ask | {"tools": tools}, tool_choice={"type": "tool", "name": "sky"})
    [call] = forced.content
    assert (call.name, Sky(**call.input).model_dump()) == ("sky", call.input)


def test_what_claude_code_sends(agent_server):
    """The shape of version 2.1's requests. Its first block differs between prompts."""
    cached = {"cache_control": {"type": "ephemeral"}}

    def create(version):
        with agent_server.anthropic(None, auth_token="bob") as client:
            return client.beta.messages.create(
                **ASK
                | {"messages": [QUESTION, {"role": "system", "content": [text("a")]}]}
                | {"max_tokens": 32000, "timeout": 60},
                system=[text(f"x-anthropic-billing-header: {version};"), text("b" * 99) | cached],
                metadata={"user_id": "{}"},
                thinking={"type": "adaptive", "display": "omitted"},
                context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
                output_config={"effort": "high"},
                betas=["claude-code-20250219"],
            )

    assert create(1).stop_reason == "tool_use"
    assert create(2).usage.input_tokens <= 32


def chat_of(*messages, **fields):
    return to_chat(CountTokensRequest.model_validate({"messages": list(messages), **fields}))


def test_blocks_become_chat_messages():
    source = {"type": "base64", "media_type": "image/png", "data": "AA=="}
    image = {"type": "image", "source": source}
    document = {"type": "document", "title": "b", "source": {"type": "text", "data": "c"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image], "is_error": True}
    chat = chat_of(
        {"role": "user", "content": [image, document]},
        {"role": "system", "content": "gone", "clear_at": "next_user_message"},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
        },
        {"role": "user", "content": [result, text("d")]},
        {"role": "assistant", "content": "e"},
        system="a",
    )
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    call = {"id": "1", "function": {"name": "f", "arguments": {}}}
    assert chat["messages"] == [
        {"role": "system", "content": [text("a")]},
        {"role": "user", "content": [picture, text("b\nc")]},
        {"role": "assistant", "content": [], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [text("The call failed."), picture]},
        {"role": "user", "content": [text("d")]},
        {"role": "assistant", "content": [text("e")]},
    ]
    assert chat["continue_final_message"]


def test_a_deferred_tool_is_shown_once_a_message_brings_it_in():
    def change(kind, name):
        return {"type": kind, "tool": {"type": "tool_reference", "name": name}}

    found = [{"type": "tool_reference", "tool_name": "found"}]
    chat = chat_of(
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}],
        },
        {"role": "system", "content": [change("tool_addition", "added")]},
        {"role": "system", "content": [change("tool_removal", "weather")]},
        tools=[WEATHER]
        + [WEATHER | {"name": name, "defer_loading": True} for name in ("found", "added", "not")],
    )
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["found", "added"]


def asked(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"tools": [{"type": "web_search_20250305"}]}, "the type 'web_search_20250305' is not"),
        ({"mcp_servers": [{"url": "x"}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
        (asked({"type": "document", "source": {"type": "url"}}), "source: the type 'url' is not"),
        (asked({"type": "thinking", "thinking": "", "signature": "trtstack.!"}), "been changed"),
        (asked(), "messages: List should have at least 1"),
        ({"tool_choice": {"type": "tool"}}, "needs a name"),
        ({"max_tokens": None}, "max_tokens: Input should be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(agent_server, fields, complaint):
    reply = agent_server.http.post(PATH, json=PROMPT | {"max_tokens": 1} | fields)
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert complaint in reply.json()["error"]["message"]


def test_every_error_has_anthropics_shape(agent_server):
    post = agent_server.http.post
    replies = [
        post(PATH, headers={"x-api-key": "eve"}),
        post(PATH, json=PROMPT | {"max_tokens": 1, "model": "claude"}),
        post(f"{PATH}/batches"),
        post(f"{PATH}/count_tokens", content=b" " * 70_000),
    ]
    assert [(reply.status_code, reply.json()["error"]["type"]) for reply in replies] == [
        (401, "authentication_error"),
        (404, "not_found_error"),
        (404, "not_found_error"),
        (413, "request_too_large"),
    ]
