"""/v1/responses, through the official client and the Agents SDK."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.scripted_agent import ANSWER, BLANKS, QUOTE, REMARK, THOUGHT
from support.server import MODEL
from trtstack.serve.agents.responses import translation
from trtstack.serve.agents.responses.protocol import ResponsesRequest
from trtstack.serve.agents.responses.store import ResponseStore, Stored
from trtstack.serve.errors import ApiError

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
ASK = {"model": MODEL, "input": "Oslo?", "tools": [WEATHER], "temperature": 0}


@pytest.fixture(scope="module")
def responses(agent_server):
    with agent_server.client("ann") as client:
        yield client.responses


def events_of(server, **fields):
    lines = server.http.post(PATH, json=ASK | fields | {"stream": True}).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::3]]
    assert lines[::3] == [f"event: {event['type']}" for event in events]
    return events


def result_for(response):
    return {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "20"}


def test_reasoning_text_and_a_call(responses):
    response = responses.create(**ASK, metadata={"run": "1"})
    Response.model_validate(response.to_dict())  # the client itself checks nothing
    reasoning, _, call = response.output
    assert (reasoning.content[0].text, response.output_text) == (THOUGHT, REMARK)
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert (response.status, response.metadata) == ("completed", {"run": "1"})
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (9, 2)
    counted = responses.input_tokens.count(model=MODEL, input="Oslo?", tools=[WEATHER])
    assert counted.input_tokens == usage.input_tokens
    unreasoned = responses.create(**ASK, reasoning={"effort": "none"})
    assert [item.type for item in unreasoned.output] == ["message", "function_call"]


def test_a_stream_builds_the_same_response(agent_server, responses):
    events = events_of(agent_server)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == [*range(len(events))]

    def joined(name):
        return "".join(e["delta"] for e in events if e["type"] == f"response.{name}.delta")

    assert (joined("reasoning_text"), joined("output_text")) == (THOUGHT, REMARK)
    assert joined("function_call_arguments") == '{"city": "Oslo"}'
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    with responses.stream(**ASK) as stream:
        final = stream.get_final_response()
    assert responses.retrieve(final.id).output_text == final.output_text == REMARK


def test_a_call_that_is_cut_is_incomplete(agent_server):
    last = events_of(agent_server, max_output_tokens=7)[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in last["response"]["output"]][1:] == [
        "completed",
        "incomplete",
    ]


def test_structured_output_and_a_forced_call(responses):
    class Sky(pydantic.BaseModel):
        sky: Literal["clear"]

    ask = ASK | {"max_output_tokens": 200, "extra_body": {"logit_bias": dict.fromkeys(BLANKS, -99)}}
    assert responses.parse(**ask | {"tools": []}, text_format=Sky).output_parsed.sky == "clear"
    sky = WEATHER | {"name": "sky", "parameters": Sky.model_json_schema()}
    choice = {"type": "function", "name": "sky"}
    call = responses.create(**ask | {"tools": [WEATHER, sky]}, tool_choice=choice).output[-1]
    assert (call.name, json.loads(call.arguments)) == ("sky", {"sky": "clear"})


def test_a_stored_response_continues_as_its_items_would(responses):
    first = responses.create(**ASK | {"input": "Oslo? " * 20})
    stored = responses.create(**ASK | {"input": [result_for(first)]}, previous_response_id=first.id)
    items = [{"role": "user", "content": "Oslo? " * 20}, *first.output, result_for(first)]
    resent = responses.create(**ASK | {"input": items}, store=False)
    assert stored.output_text == resent.output_text == ANSWER
    assert (length := stored.usage.input_tokens) == resent.usage.input_tokens
    assert resent.usage.input_tokens_details.cached_tokens > length - 33
    third = responses.create(**ASK, previous_response_id=stored.id)
    assert third.usage.input_tokens > length
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(resent.id)


def test_responses_and_prefixes_are_private_to_their_key(agent_server, responses):
    ask = ASK | {"input": "A secret. " * 20, "tools": []}
    own = responses.create(**ask)
    with agent_server.client("bob") as bob:
        for attempt in (
            lambda: bob.responses.retrieve(own.id),
            lambda: bob.responses.delete(own.id),
            lambda: bob.responses.create(**ASK, previous_response_id=own.id),
        ):
            with pytest.raises(openai.NotFoundError, match="was not found"):
                attempt()
        assert bob.responses.create(**ask).usage.input_tokens_details.cached_tokens == 0
    assert responses.retrieve(own.id) == own
    responses.delete(own.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(own.id)


def test_the_key_that_stores_the_most_makes_room():
    entry = Stored(b"r" * 100, b"h" * 100)
    store = ResponseStore(4 * entry.size)
    store.put(b"ann", "oldest", entry)
    for number in range(10):
        store.put(b"bob", str(number), entry)
        store.get(b"bob", "0")
    store.put(b"bob", "huge", Stored(b"r" * 5000, b""))
    assert all(store.get(*key) for key in [(b"ann", "oldest"), *((b"bob", n) for n in "089")])
    for gone in ("7", "huge"):
        with pytest.raises(ApiError):
            store.get(b"bob", gone)


def test_a_stored_conversation_cannot_outgrow_a_body(responses):
    """A summary beside content is no part of the prompt, so the context is no limit."""
    unseen = {"type": "reasoning", "content": [{"text": "a"}], "summary": [{"text": "a" * 40_000}]}
    ask = ASK | {"input": [unseen, {"role": "user", "content": "Oslo?"}]}
    second = responses.create(**ask, previous_response_id=responses.create(**ask).id)
    with pytest.raises(openai.APIStatusError, match="stored conversation is larger") as refusal:
        responses.create(**ASK, previous_response_id=second.id)
    assert refusal.value.status_code == 413


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_runs_a_tool_loop(agent_server, streams):
    import agents

    asked = []

    @agents.function_tool(strict_mode=False)
    def weather(city: str) -> str:
        asked.append(city)
        return "20 degrees"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        url = f"{agent_server.url}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="ann", http_client=http) as client:
            agent = agents.Agent(
                name="forecaster",
                instructions="Be brief.",
                tools=[weather],
                model=agents.OpenAIResponsesModel(MODEL, client),
                model_settings=agents.ModelSettings(temperature=0),
            )
            if not streams:
                return await agents.Runner.run(agent, "Oslo?")
            result = agents.Runner.run_streamed(agent, "Oslo?")
            async for _ in result.stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
    assert (asyncio.run(run()).final_output, asked) == (ANSWER, ["Oslo"])


def said(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": "msg_1", "role": role, "content": parts}


def test_what_codex_sends(responses):
    """The shape of version 0.177's requests."""
    patch = {"type": "grammar", "syntax": "lark", "definition": 'start: "patch"'}
    response = responses.create(
        **ASK
        | {
            "input": [said("developer", "a"), said("developer", "b"), *[said("user", "c")] * 2],
            "tools": [
                {"type": "custom", "name": "weather", "format": patch},
                {"type": "namespace", "name": "goals", "description": "d", "tools": [WEATHER]},
                {"type": "web_search", "external_web_access": False},
            ],
        },
        tool_choice="auto",
        parallel_tool_calls=True,
        reasoning={"summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="thread",
        extra_body={"client_metadata": {"thread_id": "thread"}},
    )
    assert (response.output[-1].type, response.output[-1].name) == ("custom_tool_call", "weather")


def test_a_forced_custom_tool_of_a_namespace(responses):
    goals = {"type": "namespace", "name": "goals", "tools": [{"type": "custom", "name": "set"}]}
    choice = {"type": "custom", "name": "set", "namespace": "goals"}
    bias = dict.fromkeys(BLANKS, -99) | {QUOTE: 99}
    fields = {"tools": [goals], "tool_choice": choice, "extra_body": {"logit_bias": bias}}
    call = responses.create(
        **ASK | fields, reasoning={"effort": "none"}, max_output_tokens=200
    ).output[-1]
    assert (call.namespace, call.name, call.input) == ("goals", "set", "")


def test_items_become_chat_messages():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "auto"}
    items = [
        {"role": "user", "content": [image]},
        {"role": "user", "content": "b"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "c"}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "d"},
        {"type": "function_call_output", "call_id": "1", "output": [image]},
    ]
    request = ResponsesRequest.model_validate({"instructions": "a", "input": items})
    picture = {"type": "image_url", "image_url": {"url": image["image_url"], "detail": "auto"}}
    calls = [
        {"id": "1", "function": {"name": "n__f", "arguments": "{}"}},
        {"id": "2", "function": {"name": "g", "arguments": {"input": "d"}}},
    ]
    assert translation.to_chat(request, request.input)["messages"] == [
        {"role": "system", "content": [{"type": "text", "text": "a"}]},
        {"role": "user", "content": [picture, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": [], "reasoning": "c", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": [picture]},
    ]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"tools": [WEATHER, {"type": "file_search"}]}, "tools[1]: the type 'file_search' is not"),
        ({"tools": [{"type": "mcp", "server_url": "x"}]}, "'mcp' is not supported"),
        ({"tools": [{"type": "web_search"}]}, "hosted tool 'web_search' is not supported"),
        ({"tool_choice": {"type": "code_interpreter"}}, "'code_interpreter' is not supported"),
        ({"tools": [WEATHER] * 129}, "at most 128"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference' is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file' is not"),
        ({"input": [{"type": "reasoning", "reasoning": 1, "content": [1]}]}, "input[0]"),
        ({"input": []}, "input must hold"),
        ({"input": "a" * 3000}, "maximum context length is 2048"),
        ({"background": True}, "background is not supported"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "log-probabilities are not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"seed": "one"}, "seed: Input should be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(agent_server, fields, complaint):
    reply = agent_server.http.post(PATH, json=ASK | fields)
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]["message"]
