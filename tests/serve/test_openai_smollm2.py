"""The official client, a real server and a real model."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.checkpoints import SMOLLM2
from support.server import MODEL
from trtstack import LLM, SamplingParams

pytestmark = [
    pytest.mark.real_model,
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client, of /v1/completions
]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]


def chat(client, messages=QUESTION, **options):
    options = {"temperature": 0, "max_completion_tokens": 12, **options}
    return client.chat.completions.create(model=MODEL, messages=messages, **options)


def complete(client, prompt, **options):
    options = {"temperature": 0, "max_tokens": 6, **options}
    return client.completions.create(model=MODEL, prompt=prompt, **options)


@pytest.fixture(scope="module")
def reference_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM2)


def test_a_chat_has_openais_shape(smol, reference_tokenizer):
    # Whether it stops after one sentence is a near tie, which the kernel sets decide differently.
    reply = ChatCompletion.model_validate(chat(smol, max_completion_tokens=300).to_dict())
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop"
    prompt = reference_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert reply.usage.prompt_tokens == len(prompt["input_ids"])
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_a_stream_joins_to_the_whole_reply(smol):
    options = {"n": 2, "temperature": 1, "seed": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(smol, **options)
    *chunks, last = chat(smol, stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert len({ChatCompletionChunk.model_validate(c.to_dict()).id for c in chunks}) == 1
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content
        assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]
    assert whole.choices[0].logprobs != whole.choices[1].logprobs


@pytest.mark.parametrize("text", ["聪明的猫", "नमस्ते", "🦜🧪", "שלום\u2028"])
def test_a_stream_joins_in_any_script(smol, text):
    whole = complete(smol, text * 6, max_tokens=14).choices[0].text
    chunks = complete(smol, text * 6, max_tokens=14, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole
    assert not whole.rstrip("\ufffd").isascii()
    assert "\ufffd" not in whole.rstrip("\ufffd")


def test_answers_and_scores_are_the_python_apis(smol, smol_engine):
    prompt = "The capital of France is"
    params = SamplingParams(max_tokens=4, temperature=0.8, seed=7, logprobs=0, prompt_logprobs=0)
    with LLM(smol_engine, num_threads=1) as llm:
        [expected] = llm.generate(prompt, params)
    output = expected.outputs[0]
    reply = complete(smol, prompt, max_tokens=4, temperature=0.8, seed=7, echo=True, logprobs=0)
    [choice] = reply.choices
    assert choice.text == prompt + output.text == "".join(choice.logprobs.tokens)
    positions = [*expected.prompt_logprobs[1:], *output.logprobs]
    scores = [entry.logprob for position in positions for entry in position.values()]
    assert choice.logprobs.token_logprobs == [None, *scores]
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)


def test_token_bytes_spell_the_answer(smol):
    messages = [
        {"role": "user", "content": "Repeat: 🦜🦜🦜"},
        {"role": "assistant", "content": "🦜🦜"},
    ]
    extra = {"continue_final_message": True}
    [choice] = chat(smol, messages, logprobs=True, extra_body=extra).choices
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.removesuffix(b"<|im_end|>").decode(errors="replace") == choice.message.content
    assert not spelled.isascii()


def test_batched_and_token_prompts(smol, reference_tokenizer):
    prompts = ["One, two,", "The sky is"]
    alone = [complete(smol, prompt).choices[0].text for prompt in prompts]
    reply = Completion.model_validate(complete(smol, prompts, n=2).to_dict())
    assert [(c.index, c.text) for c in reply.choices] == [(i, alone[i // 2]) for i in range(4)]
    token_ids = reference_tokenizer(prompts)["input_ids"]
    assert [choice.text for choice in complete(smol, token_ids).choices] == alone
    assert complete(smol, token_ids[0], echo=True).choices[0].text == prompts[0] + alone[0]
    assert reply.usage.prompt_tokens == sum(map(len, token_ids))


def test_a_seeded_request_ignores_its_neighbours(smol):
    def sample(seed):
        return complete(smol, "Once upon", temperature=0.8, seed=seed).choices[0].text

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(sample, [None, 5, None, 5]))
    assert together[1] == together[3] == sample(5)


@pytest.mark.parametrize(
    "option",
    [
        {"frequency_penalty": 2},
        {"presence_penalty": 2},
        {"repetition_penalty": 5},
        {"no_repeat_ngram_size": 1},
        {"bad_words": ["dog"]},
        {"logit_bias": {"500": 100}},
    ],
)
def test_penalties_change_the_output(smol, option):
    prompt, length = "cat dog cat dog cat", {"max_tokens": 10}
    plain = complete(smol, prompt, **length).choices[0].text
    assert complete(smol, prompt, extra_body=option, **length).choices[0].text != plain


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}])
def test_a_narrow_filter_is_greedy(smol, option):
    narrow = complete(smol, "Once upon", temperature=5, extra_body=option)
    assert narrow.choices[0].text == complete(smol, "Once upon").choices[0].text


def test_usage_counts_cached_tokens_within_one_salt(smol):
    def cached(salt):
        usage = complete(
            smol, [*range(100, 170)], max_tokens=1, extra_body={"cache_salt": salt}
        ).usage
        return usage.prompt_tokens_details.cached_tokens

    assert (cached("a"), cached("a") >= 64, cached("b")) == (0, True, 0)


def test_tokenize_gives_what_transformers_does(smol_server, reference_tokenizer):
    def post(path, **body):
        return smol_server.http.post(path, json=body).json()

    text = "Grüße, 世界"
    tokens = reference_tokenizer.encode(text)
    reply = post("/tokenize", model=MODEL, prompt=text)
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (tokens, len(tokens), 512)
    assert post("/detokenize", tokens=tokens) == {"prompt": text}
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]
    given = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\nthere"}]
    expected = reference_tokenizer.apply_chat_template(meant, add_generation_prompt=True)
    assert post("/tokenize", messages=given)["tokens"] == expected["input_ids"]


def test_tokenizer_info_has_what_lm_eval_reads(smol_server, reference_tokenizer):
    info = smol_server.http.get("/tokenizer_info").json()
    for name in ("eos_token", "bos_token", "pad_token", "chat_template"):
        assert info[name] == getattr(reference_tokenizer, name)


def test_one_context_limit_is_advertised_and_enforced(smol):
    [model] = smol.models.list()
    assert model == smol.models.retrieve(MODEL)
    assert model.max_model_len == 512  # the model's own is 8192
    with pytest.raises(openai.BadRequestError, match=r"512 tokens.*600") as refusal:
        complete(smol, [5] * 600)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match=r"512 tokens.*500.*13"):
        complete(smol, [5] * 500, max_tokens=13)


@pytest.mark.parametrize("prompt", ["", [""], [], [[]]])
def test_a_prompt_of_no_tokens_is_refused(smol, prompt):
    with pytest.raises(openai.BadRequestError, match="empty"):
        complete(smol, prompt)


def test_the_clients_parse_helper_gets_its_model(smol):
    class Answer(pydantic.BaseModel):
        capital: Literal["Paris", "Rome"]
        sure: bool

    reply = smol.chat.completions.parse(
        model=MODEL, messages=QUESTION, response_format=Answer, temperature=0, max_tokens=40
    )
    assert reply.choices[0].message.parsed.capital == "Paris"


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({"guided_choice": ["a.b (c)", "1+1 聪"]}, ["a.b (c)", "1+1 聪"]),
        ({"structured_outputs": {"choice": ["[x]"]}}, ["[x]"]),
        ({"guided_regex": "no[12]"}, ["no1", "no2"]),
        ({"structured_outputs": {"grammar": 'root ::= "up" | "down"'}}, ["up", "down"]),
        ({"guided_grammar": 'start: "left"'}, ["left"]),
        ({"guided_json": '{"const": 42}'}, ["42"]),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, ["true", "false"]),
    ],
)
def test_vllms_constraints(smol, fields, allowed):
    [choice] = chat(smol, extra_body=fields).choices
    assert (choice.message.content in allowed, choice.finish_reason) == (True, "stop")


def test_json_mode(smol):
    [choice] = chat(smol, response_format={"type": "json_object"}, max_tokens=2).choices
    assert (choice.message.content[0], choice.finish_reason) == ("{", "length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_grammar_is_refused_alone(smol, stream):
    with pytest.raises(openai.BadRequestError):
        chat(smol, stream=stream, extra_body={"guided_regex": "(unclosed"})
    assert chat(smol, max_tokens=1).choices[0].finish_reason == "length"


def test_a_named_tool_is_called_whole_and_streamed(smol):
    choice = {"type": "function", "function": {"name": "weather"}}
    options = {"tools": TOOLS, "tool_choice": choice, "max_completion_tokens": 60}
    [whole] = ChatCompletion.model_validate(chat(smol, **options).to_dict()).choices
    [call] = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), CITY)

    state = ChatCompletionStreamState()
    for chunk in chat(smol, stream=True, **options):
        state.handle_chunk(chunk)
    [streamed] = state.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.name == "weather"
    assert streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    assert chat(smol, [*QUESTION, whole.message, result], max_tokens=2).choices[0].message.content


def test_a_required_tool_is_one_of_those_offered(smol):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 1, "seed": 1}
    for choice in chat(smol, tools=TOOLS, n=3, max_completion_tokens=60, **options).choices:
        [call] = choice.message.tool_calls
        schema = {"weather": CITY, "clock": {"const": {}}}[call.function.name]
        jsonschema.validate(json.loads(call.function.arguments), schema)


def test_tools_reach_a_model_whose_template_has_none(smol):
    with_tools, without = (chat(smol, max_tokens=1, **fields) for fields in ({"tools": TOOLS}, {}))
    assert with_tools.usage.prompt_tokens > without.usage.prompt_tokens + 50
    assert chat(smol, tools=TOOLS, tool_choice="none", max_tokens=1).choices[0].message.content
