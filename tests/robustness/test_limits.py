"""The limits of docs/reference.md below the server, whose own are in tests/serve."""

import re
from pathlib import Path

import pytest

from robustness.stored import ONE_RANK
from trtstack import LLM, SamplingParams, StructuredOutputsParams
from trtstack.frontend import limits as shared
from trtstack.llm import RequestError
from trtstack.serve import settings


@pytest.fixture(scope="module")
def llm():
    with LLM(ONE_RANK, num_threads=1) as llm:
        yield llm


def guided(**guide):
    return {"structured_outputs": StructuredOutputsParams(**guide)}


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    return schema


def with_optional_properties(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(count)}}


def generate(llm, prompt="Hello", **fields):
    return llm.generate(prompt, SamplingParams(max_tokens=3, seed=0, **fields))[0].outputs


@pytest.mark.parametrize(
    ("within", "beyond", "complaint"),
    [
        ({"prompt": "a" * 511}, {"prompt": "a" * 512}, "max_seq_len is 512"),
        (
            {"prompt": "a" * 511},
            {"prompt": "a" * (16 * 512 + 65536 + 1)},
            "characters.*limit is 73728",
        ),
        ({"n": 1024}, {"n": 1025}, "1024"),
        ({"logprobs": 64}, {"logprobs": 65}, "64"),
        (guided(json=nested(60)), guided(json=nested(64)), "recursion limit"),
        (
            guided(json=with_optional_properties(450)),
            guided(json=with_optional_properties(550)),
            "max is 2000",
        ),
        (
            guided(choice=[f"item {i}" for i in range(10_000)]),
            guided(regex="a" * (256 * 1024 + 1)),
            "limit is 262144",
        ),
        (guided(regex="(" * 50 + "a" + ")" * 50), guided(regex="(" * 10**5), "does not compile"),
    ],
    ids=["tokens", "characters", "n", "logprobs", "nesting", "properties", "guide", "parentheses"],
)
def test_a_limit_admits_real_use_and_refuses_more(llm, within, beyond, complaint):
    with pytest.raises((ValueError, RequestError), match=complaint):
        generate(llm, **beyond)
    assert len(generate(llm, **within)) == within.get("n", 1)


def test_long_lists_of_words_are_served(llm):
    words = [f"word {i}" for i in range(2000)]
    assert generate(llm, stop=words, bad_words=words, ignore_eos=True)[0].finish_reason == "length"


def test_a_huge_conversation_is_refused_before_it_is_tokenized(llm):
    with pytest.raises(RequestError, match=r"characters.*limit is 73728"):
        llm.chat([{"role": "user", "content": "a" * 10**6}])


def test_tools_nested_past_pythons_stack_are_refused(llm):
    with pytest.raises(RequestError, match="plain JSON"):
        llm.chat([{"role": "user", "content": "Hello"}], tools=[nested(10_000)])


def test_the_page_has_each_of_the_servers_limits():
    page = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
    stated = re.findall(r"\d[\d,]*\d", page.partition("## Server limits")[2].partition("\n#")[0])
    every = vars(settings) | vars(shared)
    limits = {name: value for name, value in every.items() if name.startswith("MAX_")}
    assert limits and not [name for name, value in limits.items() if f"{value:,}" not in stated]
