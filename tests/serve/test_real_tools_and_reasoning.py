"""Models that were trained to call tools and to reason, through the server and official client."""

import json
import re
from typing import Literal

import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.checkpoints import GRANITE_MOE, SMOLLM3
from support.server import MODEL, Server
from trtstack.text import Tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.real_model, pytest.mark.timeout(3600)]

WEATHER = {
    "name": "get_weather",
    "description": "The current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]
# In place of SmolLM3's own instructions, which are long, and ask for long thoughts.
BRIEFLY = "Be brief."
OF_WEATHER = "What is the weather in Paris?"


@pytest.fixture(scope="module")
def client_of(engine_for, tmp_path_factory):
    """The date in a model's template is fixed, so that its answers do not change by the day."""

    def serve(model):
        engine, template = engine_for(model, qformat="int4"), tmp_path_factory.mktemp("t") / "chat"
        source = Tokenizer(engine).chat_templates["default"]
        template.write_text(re.sub(r"strftime_now\(.*?\)", "'July 1, 2025'", source))
        with Server(engine, "--max-seq-len", 2048, "--chat-template", template) as server:
            with server.client() as client:
                yield client
            assert server.log() == ""

    return serve


@pytest.fixture(scope="module")
def smollm3(client_of):
    yield from client_of(SMOLLM3)


@pytest.fixture(scope="module")
def granite(client_of):
    yield from client_of(GRANITE_MOE)


def asked(question, system=BRIEFLY):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def calls_of(choice):
    calls = choice.message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def reasoning_of(choice):
    return getattr(choice.message, "reasoning_content", None) or ""


def chat(client, messages, **options):
    """Asks twice at once, and checks that the stream joins to the whole reply."""
    options = {"model": MODEL, "temperature": 0, "max_completion_tokens": 600, **options}
    state = ChatCompletionStreamState()
    with client.chat.completions.create(messages=messages, stream=True, **options) as stream:
        [whole] = client.chat.completions.create(messages=messages, **options).choices
        for chunk in stream:
            state.handle_chunk(chunk)
    [joined] = state.current_completion_snapshot.choices
    assert (joined.message.content or "") == (whole.message.content or "")
    assert (reasoning_of(joined), calls_of(joined)) == (reasoning_of(whole), calls_of(whole))
    assert joined.finish_reason == whole.finish_reason
    text = whole.message.content or ""
    assert "think>" not in reasoning_of(whole) + text
    assert "tool_call" not in text  # which the reasoning may speak of
    return whole


def answer_to(client, messages, choice, **options):
    """Sends back the choice that called, with a result for each of its calls."""
    assert choice.finish_reason == "tool_calls"
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "clear"}'}
        for call in choice.message.tool_calls
    ]
    answer = chat(client, [*messages, choice.message, *results], tools=TOOLS, **options)
    assert answer.finish_reason == "stop"
    return answer.message.content


@pytest.mark.parametrize(
    ("system", "options", "reasons"),
    [
        (f"{BRIEFLY} /no_think", {}, False),
        (BRIEFLY, {"reasoning_effort": "none"}, False),
        (BRIEFLY, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, False),
        (f"{BRIEFLY} /think", {"reasoning_effort": "none"}, True),
    ],
)
def test_each_switch_of_reasoning(system, options, reasons, smollm3):
    choice = chat(smollm3, asked("What is 6 times 7?", system), max_completion_tokens=6, **options)
    assert (bool(reasoning_of(choice)), bool(choice.message.content)) == (reasons, not reasons)


@pytest.mark.parametrize(
    ("effort", "tool_choice"), [("none", "auto"), ("low", "auto"), ("low", "required")]
)
def test_a_call_and_its_result(effort, tool_choice, smollm3):
    messages = asked(OF_WEATHER)
    choice = chat(smollm3, messages, tools=TOOLS, tool_choice=tool_choice, reasoning_effort=effort)
    assert calls_of(choice) == [("get_weather", {"city": "Paris"})]
    assert bool(reasoning_of(choice)) == (effort != "none")
    # When it reasons about a result, this model repeats its call in place of an answer.
    assert "23" in answer_to(smollm3, messages, choice, reasoning_effort="none")


@pytest.mark.parametrize("served", ["smollm3", "granite"])
def test_a_call_is_forced_where_none_is_needed(served, request):
    named = {"type": "function", "function": {"name": "get_weather"}}
    client, messages = request.getfixturevalue(served), asked("Is Oslo in Norway?")
    choice = chat(client, messages, tools=TOOLS, tool_choice=named, reasoning_effort="none")
    assert calls_of(choice) == [("get_weather", {"city": "Oslo"})]


def test_a_schema_binds_the_answer_after_free_reasoning(smollm3):
    class Product(pydantic.BaseModel, extra="forbid"):
        value: int
        parity: Literal["even", "odd"]

    schema = {"name": "product", "strict": True, "schema": Product.model_json_schema()}
    response_format = {"type": "json_schema", "json_schema": schema}
    choice = chat(smollm3, asked("What is 6 times 7?"), response_format=response_format)
    assert reasoning_of(choice)
    assert Product.model_validate_json(choice.message.content) == Product(value=42, parity="even")


def test_the_templates_own_variable_for_tools_leaves_calls_as_text(smollm3):
    variables = {"xml_tools": [WEATHER], "enable_thinking": False}
    reply = smollm3.chat.completions.create(
        model=MODEL,
        messages=asked(OF_WEATHER),
        temperature=0,
        extra_body={"chat_template_kwargs": variables},
    )
    assert '<tool_call>\n{"name": "get_weather"' in reply.choices[0].message.content


def test_granite_makes_two_calls_and_reads_their_results(granite):
    messages = [{"role": "user", "content": "What is the weather in Oslo and in Rome?"}]
    choice = chat(granite, messages, tools=TOOLS)
    assert calls_of(choice) == [("get_weather", {"city": city}) for city in ("Oslo", "Rome")]
    assert "23" in answer_to(granite, messages, choice)


def test_granite_runs_a_tool_loop_over_responses_and_messages(granite):
    question, cities = "What is the weather in Oslo and in Rome?", ("Oslo", "Rome")
    tools = [{"type": "function", **WEATHER}]
    ask = {"model": MODEL, "tools": tools, "temperature": 0, "max_output_tokens": 96}
    first = granite.responses.create(**ask, input=question)
    assert [json.loads(call.arguments) for call in first.output] == [{"city": c} for c in cities]
    ids, result = [call.call_id for call in first.output], "Rain, 17 degrees"
    outputs = [{"type": "function_call_output", "call_id": i, "output": result} for i in ids]
    answer = granite.responses.create(**ask, input=outputs, previous_response_id=first.id)
    assert "17" in answer.output_text

    uses = [
        {"type": "tool_use", "id": i, "name": WEATHER["name"], "input": {"city": city}}
        for i, city in zip(ids, cities, strict=True)
    ]
    results = [{"type": "tool_result", "tool_use_id": i, "content": result} for i in ids]
    turns = [("user", question), ("assistant", uses), ("user", results)]
    body = {
        "tools": [WEATHER | {"input_schema": WEATHER["parameters"]}],
        "messages": [{"role": role, "content": content} for role, content in turns],
        "temperature": 0,
        "max_tokens": 96,
    }
    message = granite.post("/messages", body=body, cast_to=object)
    assert message["content"] == [{"type": "text", "text": answer.output_text}]
