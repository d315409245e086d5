"""Each field of `logprobs` agrees with the text that is returned, and with the distribution."""

import json
import math

import pytest

from api.scripted_model import PROMPT, SCRIPT, TEXT, token_id
from support.server import MODEL
from trtstack.executor import ScoredTokens
from trtstack.serve.openai.logprobs import completion_logprobs, scored_columns
from trtstack.text.token_places import Place

LETTER_BYTE = token_id("<0x61>")  # reads as the token "a" does


def choice_of(server, prompt, **fields):
    """The one choice, which a stream's chunks must add up to."""
    [choice] = server.complete(prompt, **fields)["choices"]
    body = {"model": MODEL, "prompt": prompt, "temperature": 0, "stream": True, **fields}
    events = server.http.post("/v1/completions", json=body).text.split("\n\n")[:-2]
    text, joined = "", {name: [] for name in choice["logprobs"]}
    for event in events:
        [chunk] = json.loads(event.removeprefix("data: "))["choices"]
        text += chunk["text"]
        for name, values in chunk["logprobs"].items():
            joined[name] += values
    assert (text, joined) == (choice["text"], choice["logprobs"])
    return choice["text"], choice["logprobs"]


def placed(logprobs):
    return list(zip(logprobs["text_offset"], logprobs["tokens"], strict=True))


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (" the cat", [(0, "<s>"), (0, ""), (0, " the"), (4, " cat"), (8, "a")]),
        ("<s>on</s>mat", [(0, "<s>"), (0, "<s>"), (3, "on"), (5, "</s>"), (9, "mat"), (12, "a")]),
        ([token_id("▁the"), token_id("</s>")], [(0, "the"), (3, "</s>"), (7, "a")]),
        ([token_id("<0xE8>"), token_id("▁on")], [(0, r"bytes:\xe8"), (1, " on"), (4, "a")]),
    ],
)
def test_an_echo_places_each_token(server, prompt, expected):
    text, logprobs = choice_of(server, prompt, echo=True, logprobs=2, max_tokens=1)
    assert placed(logprobs) == expected and len(text) == expected[-1][0] + 1
    for name, score, top in list(zip(*list(logprobs.values())[:3], strict=True))[1:]:
        assert top[name] == score


def test_an_answer_places_each_token(server):
    text, logprobs = choice_of(server, PROMPT, logprobs=0, max_tokens=99)
    assert text == TEXT
    assert logprobs["text_offset"] == [*range(27), 32, 32, 32, 33, 33, 33, 39, 40]
    text, logprobs = choice_of(server, PROMPT, logprobs=0, max_tokens=99, skip_special_tokens=False)
    assert text[33:] == "<s> world." and logprobs["text_offset"][30:] == [33, 36, 36, 42, 43]


def test_a_first_word_reads_without_the_space_that_the_text_drops(server):
    bias = {token_id("▁on"): 100}
    text, logprobs = choice_of(server, "", logprobs=0, max_tokens=2, logit_bias=bias)
    assert (text, placed(logprobs)) == ("on on", [(0, "on"), (2, " on")])


def test_no_offset_lies_beyond_a_stop_string(server):
    text, logprobs = choice_of(server, PROMPT, logprobs=0, stop=["bcx", "defg"])
    assert (text, logprobs["text_offset"]) == ("abc", [0, 1, 2, 3, 3, 3, 3])


def test_tokens_that_read_the_same_keep_their_own_scores(server):
    _, logprobs = choice_of(server, PROMPT, logprobs=1, max_tokens=1, logit_bias={LETTER_BYTE: 100})
    [top] = logprobs["top_logprobs"]
    assert top == pytest.approx({f"token_id:{SCRIPT[0]}": 0, "a": -16}, abs=0.01)


def test_every_choice_of_every_prompt_has_its_echo(server):
    prompts, fields = ["on 聪 " * 100, "the"], {"echo": True, "logprobs": 3, "max_tokens": 200}
    alone = [server.complete(prompt, **fields)["choices"][0] for prompt in prompts]
    choices = server.complete(prompts, n=3, **fields)["choices"]
    assert choices == [alone[index // 3] | {"index": index} for index in range(6)]


@pytest.mark.parametrize("count", [0, 3])
def test_a_chats_bytes_spell_its_answer(client, count):
    [choice] = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": PROMPT}],
        temperature=0,
        max_tokens=30,
        logprobs=True,
        top_logprobs=count,
    ).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(e.bytes) for e in entries).decode() == choice.message.content == TEXT[:33]
    for entry in entries:
        top = [(each.token, each.bytes, each.logprob) for each in entry.top_logprobs]
        assert len(top) == count and top[:1] == [(entry.token, entry.bytes, entry.logprob)][:count]


def test_infinite_scores_stay_valid_json():
    scored = ScoredTokens(2, [1, 2], [-math.inf, math.nan])
    encoded = completion_logprobs([scored_columns(None, scored, [Place(0, None)])])
    [top] = json.loads(b"".join(encoded.parts))["top_logprobs"]
    assert top == {"token_id:1": -9999, "token_id:2": -9999}
