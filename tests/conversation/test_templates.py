"""Prompts must have the ids that transformers gives them."""

from datetime import datetime

import pytest
from transformers import PreTrainedTokenizerFast

from api.text_fixtures import byte_level_folder, save_sentencepiece, sentencepiece_tokenizer
from trtstack.conversation import ChatFormat
from trtstack.text import Tokenizer

MESSAGES = [
    {"role": "user", "content": "hello <b>聪</b> {{ 7 * 7 }}"},
    {"role": "assistant", "content": "the cat", "tool_calls": None},
    {"role": "user", "content": "sat on"},
]
TOOLS = [{"name": "météo", "description": "a < b & c", "arguments": {"z": 1, "a": None}}]
TEMPLATE = """{{ bos_token }}
{% if tools is not none %}
    {{ tools | tojson }}{{ tools[0] | tojson(indent=2, sort_keys=true) }}
{% endif %}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'hidden' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content + eos_token }}{% endgeneration %}
    {% else %}
        [{{ state.turns }}] {{ message.content }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}answer{{ mood }}:{% endif %}
"""


def our_ids(folder, messages=MESSAGES, **options):
    return ChatFormat(Tokenizer(folder)).prompt(messages, **options).token_ids


def their_ids(folder, add_generation_prompt=True, chat_template_kwargs=None, **options):
    return PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        MESSAGES,
        add_generation_prompt=add_generation_prompt,
        return_dict=False,
        **options,
        **(chat_template_kwargs or {}),
    )


def test_a_real_template():
    assert our_ids(byte_level_folder()) == their_ids(byte_level_folder())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tools": TOOLS},
        {"add_generation_prompt": False},
        {"chat_template_kwargs": {"mood": " calmly"}},
    ],
)
def test_the_dialect_and_one_bos(tmp_path, options):
    save_sentencepiece(tmp_path, chat_template=TEMPLATE)
    token_ids = our_ids(tmp_path, **options)
    assert token_ids == their_ids(tmp_path, **options)
    assert token_ids.count(1) == Tokenizer(tmp_path).encode("hello").count(1) == 1


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"chat_template": "terse"}])
def test_named_templates(tmp_path, options):
    named = {"default": "the cat", "tool_use": "the mat {{ tools }}", "terse": "hello"}
    saved = [{"name": name, "template": template} for name, template in named.items()]
    save_sentencepiece(tmp_path, chat_template=saved)
    assert our_ids(tmp_path, **options) == their_ids(tmp_path, **options)


def test_a_template_file_wins_and_may_come_from_windows(tmp_path):
    expected = our_ids(save_sentencepiece(tmp_path, chat_template=TEMPLATE))
    save_sentencepiece(tmp_path, chat_template="overruled", bos_token={"content": "<s>"})
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    assert our_ids(tmp_path) == expected


def test_a_template_can_read_the_clock(tmp_path):
    tokenizer = Tokenizer(save_sentencepiece(tmp_path, chat_template="{{ strftime_now('%Y') }}"))
    year = datetime.now().year
    assert int(ChatFormat(tokenizer).prompt(MESSAGES).text) in (year, year + 1)


@pytest.mark.parametrize(
    ("messages", "template", "complaint"),
    [
        (MESSAGES, "{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        (MESSAGES, "{{ messages.__class__.__mro__ }}", "unsafe"),
        (MESSAGES, "{{ messages.append(1) }}", "unsafe"),
        (MESSAGES, "{% if %}", "chat template failed"),
        (MESSAGES, "{{ 'x' * 10**12 }}", "more than 67108864 characters"),
        (MESSAGES, "{% for _ in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "characters"),
        (MESSAGES, "{{ 9 ** 999999999 }}", "65536 bits"),
        (MESSAGES, "missing", "no chat template named 'missing'"),
        ([], None, "one or more messages"),
        (["hello"], None, "message 0 must be a dict"),
        ([{"role": "user", "content": "", "a": object()}], None, "plain JSON data"),
        (
            [{"role": "user", "content": [{"type": "audio"}]}],
            None,
            "a list of text and image parts",
        ),
        ([{"role": "user"}], None, "needs content"),
    ],
)
def test_failures_are_explained(tmp_path, messages, template, complaint):
    save_sentencepiece(tmp_path, chat_template=TEMPLATE)
    with pytest.raises(ValueError, match=complaint):
        our_ids(tmp_path, messages, chat_template=template)


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_an_endless_template_is_stopped(tmp_path, monkeypatch, template):
    monkeypatch.setattr("trtstack.conversation.template.MAX_SECONDS", 0.01)
    with pytest.raises(ValueError, match="takes more than"):
        our_ids(save_sentencepiece(tmp_path), chat_template=template)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", b"\xff"),
        ("tokenizer_config.json", b"[" * 100_000),
        ("tokenizer_config.json", b'{"chat_template": [1]}'),
        ("tokenizer_config.json", b'{"chat_template": {"default": 5}}'),
    ],
    ids=range(4),
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    (save_sentencepiece(tmp_path) / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} cannot be read.*rebuild"):
        Tokenizer(tmp_path)


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    saved = sentencepiece_tokenizer()
    expected = [saved.encode(text).ids for text in ("hello", "the cat sat on the mat")]
    saved.enable_truncation(4)
    saved.enable_padding(length=4)
    tokenizer = Tokenizer(save_sentencepiece(tmp_path, saved))
    assert [tokenizer.encode(text) for text in ("hello", "the cat sat on the mat")] == expected
