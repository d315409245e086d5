"""Where tokens stand in a text, and how `LLM` spells them."""

import pytest
import tokenizers
from tokenizers import normalizers, processors

from api.scripted_model import PROMPT, SCRIPT, TEXT, token_id
from api.text_fixtures import (
    byte_level_folder,
    metaspace_tokenizer,
    save_sentencepiece,
    sentencepiece_tokenizer,
)
from trtstack import SamplingParams
from trtstack.text import Tokenizer
from trtstack.text.token_places import Placer, places_in_source


def in_source(folder, text):
    tokenizer = Tokenizer(folder)
    return places_in_source(tokenizer, text, tokenizer.encode(text), add_special_tokens=True)


@pytest.mark.parametrize(
    ("make", "text", "expected"),
    [
        (metaspace_tokenizer, " the cat", [(0, " the"), (4, " cat")]),
        (metaspace_tokenizer, "the cat", [(0, "the"), (3, " cat")]),
        (sentencepiece_tokenizer, " the cat", [(0, ""), (0, " the"), (4, " cat")]),
        (
            sentencepiece_tokenizer,
            "<s>the</s>on",
            [(0, "<s>"), (3, "the"), (6, "</s>"), (10, "on")],
        ),
        (sentencepiece_tokenizer, "on聪 mat", [(0, "on"), *[(2, None)] * 3, (3, " mat")]),
    ],
)
def test_a_prompts_tokens_stand_where_they_were_written(tmp_path, make, text, expected):
    assert in_source(save_sentencepiece(tmp_path, make()), text) == [(0, None), *expected]


def test_a_normalizer_and_an_added_end_move_no_token(tmp_path):
    tokenizer = metaspace_tokenizer()
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 2)]
    )
    places = in_source(save_sentencepiece(tmp_path, tokenizer), "Theﬁ CAT")
    assert places == [(0, "The"), (3, ""), (3, "ﬁ"), (4, " CAT"), (8, None)]


def test_spans_that_leave_out_spaces_are_widened(tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(byte_level_folder() / "tokenizer.json"))
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    text = " hi hi   there\n    you "
    places = in_source(save_sentencepiece(tmp_path, tokenizer), text)
    assert [place.text for place in places] == [
        tokenizer.decode([token]) for token in tokenizer.encode(text).ids
    ]


def test_a_token_stands_after_the_character_that_it_breaks_off(tmp_path):
    placer = Placer(Tokenizer(save_sentencepiece(tmp_path)), skip_special_tokens=True)
    token_ids = map(token_id, ["<s>", "▁on", "<0xE8>", "<0x81>", "▁mat"])  # on\ufffd\ufffd mat
    assert placer.place(token_ids) == [(0, None), (0, "on"), (2, None), (2, None), (4, " mat")]


def test_decoded_tokens_spell_the_text(llm):
    params = SamplingParams(temperature=0, max_tokens=99, logprobs=2, prompt_logprobs=0)
    [result] = llm.generate(PROMPT, params)
    assert [e.decoded_token for p in result.prompt_logprobs[1:] for e in p.values()] == [
        "the",
        " cat",
    ]
    [output] = result.outputs
    spelled = [at[token].decoded_token for token, at in zip(SCRIPT, output.logprobs, strict=True)]
    assert spelled[26:] == [" hello", "", "", "聪", "<s>", "", " world", ".", "<unk>"]
    assert "".join(spelled[:-1]).replace("<s>", "") == output.text == TEXT
    streamed = [at for delta in llm.stream(PROMPT, params) for at in delta.outputs[0].logprobs]
    assert streamed == output.logprobs


def test_an_alternative_keeps_its_space(llm):
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=1, logit_bias={SCRIPT[0]: 100})
    [position] = llm.generate("xyz", params)[0].outputs[0].logprobs
    assert [entry.decoded_token for entry in position.values()] == ["a", " hello"]
