"""What the server tells a chat template, where published templates are particular."""

import pytest

from trtstack import LLM
from trtstack.serve.chat import ChatReply
from trtstack.serve.chat_protocol import ChatRequest
from trtstack.serve.conversation import ChatFormat
from trtstack.serve.errors import ApiError
from trtstack.serve.settings import Settings

# These two behave as Llama 3.1's and Qwen3's do.
ONE_CALL = """{# <|start_header_id|> "parameters" #}{% for m in messages %}
{%- if m.tool_calls | length > 1 %}{{ raise_exception("one call at a time") }}{% endif %}
{{- m.tool_calls[0].function.name if m.tool_calls else m.content }} {% endfor %}"""
THINKS = """{# tools <tool_call> #}{{ messages[0].content }}
{%- if enable_thinking is false %}<think></think>{% endif %}"""
QUESTION = {"role": "user", "content": "ask"}


@pytest.fixture(scope="module")
def prompt_of(scripted_engine):
    with LLM(scripted_engine, num_threads=1) as llm:

        def render(template, messages, **fields):
            chat_format = ChatFormat(llm, Settings(model_name="m", chat_template=template))
            request = ChatRequest.model_validate({"messages": messages, **fields})
            return ChatReply(llm, "m", chat_format, request).prompts[0].prompt

        yield render


@pytest.mark.parametrize(
    ("ids", "answered", "told"),
    [
        ("ab", "ab", "ask f A g B"),
        ("ab", "ba", "ask g B f A"),
        ("ab", "a", "ask f A g"),
        ("aa", "aa", "ask f g A A"),
    ],
)
def test_llama_takes_back_a_turn_of_several_calls(ids, answered, told, prompt_of):
    calls = [
        {"id": call_id, "function": {"name": name, "arguments": "{}"}}
        for call_id, name in zip(ids, "fg", strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": x, "content": x.upper()} for x in answered]
    messages = [QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    assert prompt_of(ONE_CALL, messages).strip() == told
    assert prompt_of(ONE_CALL, [*messages, QUESTION]).strip() == f"{told} ask"


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]},
    ],
)
def test_a_grammar_turns_thinking_off(fields, prompt_of):
    assert prompt_of(THINKS, [QUESTION]) == "ask"
    assert prompt_of(THINKS, [QUESTION], **fields) == "ask<think></think>"
    with pytest.raises(ApiError, match="enable_thinking cannot go with"):
        prompt_of(THINKS, [QUESTION], **fields, chat_template_kwargs={"enable_thinking": True})
