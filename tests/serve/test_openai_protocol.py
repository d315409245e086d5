"""Stopping, refusals and limits, on the model whose words are known."""

import codecs
import json
import math

import jsonschema
import openai
import pytest

from api.scripted_model import NAN_ID, PROMPT, SCRIPT, TEXT, token_id
from support.server import MODEL
from trtstack.serve.transport.encoded import to_json

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

MESSAGES = [{"role": "user", "content": PROMPT}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {COMPLETIONS: {"prompt": PROMPT}, CHAT: {"messages": MESSAGES}}
TOOL = {"type": "function", "function": {"name": "f"}}
MISPLACED = {"type": "json_schema", "json_schema": {"type": "object", "properties": {}}}


def complete(client, prompt=PROMPT, **options):
    options = {"temperature": 0, "max_tokens": 100, **options}
    return client.completions.create(model=MODEL, prompt=prompt, **options)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_spaces_and_split_characters_survive_streaming(client):
    whole = complete(client)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (TEXT, "stop")
    assert whole.usage.completion_tokens == len(SCRIPT)
    assert "".join(chunk.choices[0].text for chunk in complete(client, stream=True)) == TEXT


def test_events_end_with_done_and_can_count_as_they_go(server):
    options = {"continuous_usage_stats": True}
    body = {"prompt": PROMPT, "stream": True, "stream_options": options, "return_token_ids": True}
    response = server.http.post(COMPLETIONS, json=body | {"temperature": 0, "max_tokens": 100})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    token_ids = []
    for chunk in (json.loads(event.removeprefix("data: ")) for event in events):
        token_ids += chunk["choices"][0]["token_ids"]
        assert chunk["usage"]["completion_tokens"] == len(token_ids)
    assert token_ids == SCRIPT


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("defghij", "abc", "defghij"), (["defghiX"], TEXT, None), (["zz", "o聪"], TEXT[:31], "o聪")],
)
def test_a_stop_string_never_shows(client, stop, text, reason):
    options = {"model": MODEL, "messages": MESSAGES, "temperature": 0, "stop": stop}
    [choice] = client.chat.completions.create(**options).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert choice.stop_reason == reason
    chunks = client.chat.completions.create(stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


@pytest.mark.parametrize(
    ("fields", "count", "reason"),
    [
        ({"ignore_eos": True, "max_tokens": 200}, 200, "length"),
        ({"ignore_eos": True, "stop_token_ids": [token_id("c")]}, 3, "stop"),
        ({"min_tokens": 50, "max_tokens": 50}, 50, "length"),
        ({"max_completion_tokens": 5}, 5, "length"),
        ({}, 16, "length"),
    ],
)
def test_lengths(server, fields, count, reason):
    reply = server.complete(PROMPT, **fields)
    assert reply["usage"]["completion_tokens"] == count
    assert reply["choices"][0]["finish_reason"] == reason


def test_bos_comes_once_and_is_a_prompt_by_itself(server):
    assert server.complete("", max_tokens=1)["usage"]["prompt_tokens"] == 1
    tokens = server.http.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"]
    assert tokens.count(token_id("<s>")) == 1


def test_a_prompt_can_be_scored_alone(client):
    reply = complete(client, echo=True, logprobs=1, max_tokens=0)
    [choice] = reply.choices
    assert (choice.text, reply.usage.completion_tokens) == (PROMPT, 0)
    assert choice.logprobs.tokens == ["<s>", "the", " cat"]
    assert choice.logprobs.text_offset == [0, 0, 3]


def test_tokens_without_text_keep_distinct_names(client):
    tokens = complete(client, logprobs=0).choices[0].logprobs.tokens
    assert tokens[27:32] == [r"bytes:\xe8", r"bytes:\x81", r"bytes:\xaa", "<s>", "token_id:319"]


@pytest.mark.parametrize("text", ['a"\n\0', "聪\u2028\x85", "\ud800"], ids=ascii)
def test_any_text_makes_one_line_of_json(text):
    [line] = to_json({"text": text}).decode("ascii").splitlines()
    assert json.loads(line) == {"text": text}


def test_what_routers_add_is_tolerated(server):
    added = {"rid": 7, "no_stop_trim": False, "lora_path": None, "stop": None, "user": "u"}
    assert server.complete(PROMPT, max_tokens=3, **added)["choices"][0]["text"] == "abc"
    body = codecs.BOM_UTF8 + b'\r\n{"prompt": "a",\r\n"deep": %b}' % str(nested(63)).encode()
    assert server.http.post(COMPLETIONS, content=body).status_code == 200


def test_punctuation_inside_strings_is_not_counted(server):
    assert server.complete(PROMPT, max_tokens=1, unknown='\\"[{,' * 200_000)["choices"]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"max_tokens": 3.0, "n": 1.0, "seed": 1e3, "logprobs": 1.0}, "abc"),
        ({"prompt": [[float(token_id("d"))]], "stop_token_ids": [float(token_id("g"))]}, "ef"),
        ({"temperature": 100, "top_p": 0, "max_tokens": 8}, "abcdefgh"),
        ({"temperature": 100, "top_p": 1e-300, "max_tokens": 8}, "abcdefgh"),
        ({"n_predict": 2}, "ab"),
        ({"n_predict": -1, "max_tokens": 2, "grammar": "", "mirostat": 0, "typical_p": 1}, "ab"),
        ({"grammar": 'root ::= "zy"'}, "zy"),
        ({"ebnf": 'root ::= "zy"'}, "zy"),
        ({"regex": "zy"}, "zy"),
        ({"json_schema": {"const": "zy"}}, '"zy"'),
        ({"json_schema": '{"const": "zy"}'}, '"zy"'),
        ({"response_format": {"type": "json_object", "schema": {"const": "zy"}}}, '"zy"'),
        ({"response_format": {"type": "json_schema", "json_schema": {}}, "max_tokens": 1}, "{"),
    ],
    ids=str,
)
def test_other_servers_spellings_are_honoured(server, fields, text):
    assert server.complete(**{"prompt": PROMPT, **fields})["choices"][0]["text"] == text


def test_render_gives_the_prompts_that_would_run(server):
    chat = {"messages": MESSAGES, "max_tokens": 1, "response_format": {"type": "json_object"}}
    completion = {"prompt": [PROMPT, "dog"], "max_tokens": 1}
    generated = server.metric("generated_tokens_total")
    rendered = [server.http.post(f"{CHAT}/render", json=chat).json()]
    rendered += server.http.post(f"{COMPLETIONS}/render", json=completion).json()
    assert server.metric("generated_tokens_total") == generated
    assert rendered == [
        {"token_ids": choice["prompt_token_ids"]}
        for path, body in ((CHAT, chat), (COMPLETIONS, completion))
        for choice in server.http.post(path, json=body | {"return_token_ids": True}).json()[
            "choices"
        ]
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_of_many_blocks_arrives_whole(client, stream):
    prompt = "the cat 聪 " * 400
    reply = complete(client, prompt, echo=True, n=128, max_tokens=1, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert sorted((c.index, c.text) for c in choices) == [(i, prompt + "a") for i in range(128)]


def test_a_prefill_reply_tells_the_decode_worker_to_receive(server):
    sent = {"do_remote_decode": True, "remote_host": None, "remote_port": None}
    prefill = server.complete(PROMPT, max_tokens=1, min_tokens=3, kv_transfer_params=sent)
    handed = prefill["kv_transfer_params"]
    assert handed == {"do_remote_prefill": True, "do_remote_decode": False}
    decode = server.complete(PROMPT, max_tokens=3, kv_transfer_params=handed)
    assert (decode["choices"][0]["text"], "kv_transfer_params" in decode) == ("abc", False)


@pytest.mark.parametrize(
    ("path", "fields", "complaint"),
    [
        (CHAT, {"stop": [""]}, "stop[0]: String should have at least 1"),
        (CHAT, {"stop": ["x"] * 33}, "at most 32"),
        (CHAT, {"stop": "x" * 257}, "at most 256"),
        (CHAT, {"logit_bias": {"320": 1}}, "token id 320"),
        (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        (CHAT, {"stop_token_ids": [999]}, "token id 999"),
        (CHAT, {"n": 129}, "128"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_p": -0.1}, "top_p"),
        (CHAT, {"max_tokens": 8.5}, "max_tokens"),
        (CHAT, {"response_format": MISPLACED}, "belongs in response_format.json_schema.schema"),
        (CHAT, {"grammar": 'root ::= "a"', "json_schema": {}}, "only one"),
        (CHAT, {"mirostat": 2}, "mirostat is not supported"),
        (CHAT, {"repeat_penalty": 1.1}, "repeat_penalty is not supported"),
        (CHAT, {"stop_regex": "a+"}, "stop_regex is not supported"),
        (CHAT, {"unknown": [[]] * 131_072}, "more than 131072 strings, keys, arrays"),
        (CHAT, {"unknown": ["\\"] * 131_072}, "more than 131072 strings, keys, arrays"),
        (COMPLETIONS, {"prompt": [1] * 1_200_000}, "more than 1114112 values"),
        (CHAT, {"max_tokens": 10**30}, "max_tokens"),
        (CHAT, {"max_tokens": 0}, "at least 1"),
        (CHAT, {"max_tokens": 2, "min_tokens": 3}, "min_tokens 3 exceeds"),
        (CHAT, {"min_tokens": 70_000}, "needs room for 70000"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 20, "n": 8}, "limit is 4000000"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "hi"}]}, "messages[0].role: Field required"),
        (CHAT, {"messages": [{"role": "user"}]}, "needs content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'text'"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"modalities": ["audio"]}, "is not supported"),
        (CHAT, {"tool_choice": "required"}, "not in tools"),
        (CHAT, {"tools": [TOOL, TOOL]}, "same name"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
        (CHAT, {"guided_choice": []}, "one or more"),
        (CHAT, {"guided_grammar": "no grammar"}, "neither valid GBNF nor Lark"),
        (CHAT, {"guided_json": {"const": "x" * 300_000}}, "limit is 262144"),
        (CHAT, {"deep": nested(64)}, "nested more than 64"),
        (COMPLETIONS, {"prompt": [5, 320]}, "token id 320"),
        (COMPLETIONS, {"prompt": [5, -1]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "limit is 128"),
        (COMPLETIONS, {"prompt": "x" * 5_000_000}, "5000000 characters"),
        (COMPLETIONS, {"prompt": "\ud800"}, "not valid JSON"),
        (COMPLETIONS, {"temperature": math.nan}, "not valid JSON"),
        (COMPLETIONS, {"suffix": "end"}, "suffix is not supported"),
        (COMPLETIONS, {"best_of": 3}, "best_of is not supported"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/detokenize", {"tokens": [320]}, "token id 320"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(server, path, fields, complaint):
    response = server.http.post(path, content=json.dumps(VALID.get(path, {}) | fields))
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert complaint in error["message"]
    assert server.complete(PROMPT, max_tokens=1)["choices"][0]["text"] == "a"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "a", "top_p": 1e999}'],
    ids=range(6),
)
def test_a_body_that_is_no_request(server, body):
    assert server.http.post(COMPLETIONS, content=body).status_code == 400


def test_wrong_addresses_get_openais_errors(server, client):
    with pytest.raises(openai.NotFoundError, match="this server has 'model'"):
        client.completions.create(model="other", prompt=PROMPT)
    with pytest.raises(openai.NotFoundError, match="POST /v1/moderations"):
        client.moderations.create(model=MODEL, input=PROMPT)
    response = server.http.get(COMPLETIONS)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def test_nan_logits_fail_only_their_request(server, client):
    with pytest.raises(openai.InternalServerError, match="NaN"):
        complete(client, [NAN_ID])
    with pytest.raises(openai.APIError, match="NaN"):  # here, after the first token
        list(complete(client, stream=True, logit_bias={str(NAN_ID): 100}))
    assert server.http.get("/health").status_code == 200
    assert complete(client).choices[0].text == TEXT


@pytest.mark.parametrize(
    "fields",
    [
        *({}, {"n": 2}, {"n": 0}, {"n": "2"}, {"seed": None}, {"stop": "a"}, {"stop": [""]}),
        *({"unknown": 1}, {"logit_bias": {"5": 1}}, {"logit_bias": {"x": 1}}, {"best_of": 2}),
        *({"prompt": [[1]]}, {"prompt": [1, "a"]}, {"temperature": 1}, {"stream": 1}),
        *({"n": 2.0}, {"n": 1.5}, {"top_p": 0}, {"mirostat": 0}, {"mirostat": 1}),
    ],
    ids=str,
)
def test_the_openapi_schema_agrees_with_the_server(server, fields):
    description = server.http.get("/openapi.json").json()
    request_body = description["paths"][COMPLETIONS]["post"]["requestBody"]
    schema = request_body["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator({**schema, "components": description["components"]})
    body = {"prompt": PROMPT, **fields}
    assert validator.is_valid(body) == server.http.post(COMPLETIONS, json=body).is_success
