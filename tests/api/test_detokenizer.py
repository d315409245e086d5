import random

import pytest
import tokenizers

from api.text_fixtures import (
    byte_level_folder,
    gemma_tokenizer,
    save_sentencepiece,
    sentencepiece_tokenizer,
)
from trtstack.text import Detokenizer, Tokenizer

TEXTS = ["hello world, the cat sat.", "the 聪明 cat 🐈‍⬛\non  the mat", "naïve\n\n\ufffd on"]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def folder(request, tmp_path_factory):
    if request.param == "byte-level":
        return byte_level_folder()
    return save_sentencepiece(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


def chunks(tokenizer, token_ids, size=1, prompt=(), **options):
    detokenizer = Detokenizer(tokenizer, prompt, **options)
    pieces = [detokenizer.push(token_ids[i : i + size]) for i in range(0, len(token_ids), size)]
    return [*pieces, detokenizer.flush()]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_joined_chunks_are_the_text(tokenizer, text, size):
    assert "".join(chunks(tokenizer, tokenizer.encode(text), size)) == text


def test_a_character_that_spans_tokens_is_emitted_once_and_whole(tokenizer):
    prompt = tokenizer.encode("the")
    token_ids = tokenizer.encode("the聪")[len(prompt) :]
    assert len(token_ids) > 1
    assert chunks(tokenizer, token_ids, prompt=prompt) == [""] * (len(token_ids) - 1) + ["聪", ""]


@pytest.mark.parametrize("prompt", ["hello", "hello 聪"])
def test_the_first_word_keeps_its_space_after_a_prompt(tokenizer, prompt):
    prompt_ids = tokenizer.encode(prompt)
    rest = tokenizer.encode(prompt + " world")[len(prompt_ids) :]
    assert "".join(chunks(tokenizer, rest, prompt=prompt_ids)) == " world"


def test_tokens_without_text_cost_no_space(tokenizer):
    *start, last = tokenizer.encode("hello world")
    special, beyond_vocabulary = max(tokenizer.special_ids), 1_000_000
    token_ids = [*start, special, beyond_vocabulary, last]
    assert "".join(chunks(tokenizer, token_ids)) == "hello world"
    kept = "".join(chunks(tokenizer, token_ids, skip_special_tokens=False))
    assert kept.endswith(f"hello{tokenizer.decode([special])} world")


def test_an_unfinished_character_is_flushed_as_a_replacement(tokenizer):
    *shown, flushed = chunks(tokenizer, tokenizer.encode("the聪")[:-1])
    assert "".join(shown) == "the"
    assert set(flushed) == {"\ufffd"}


def test_a_long_run_of_invalid_bytes_is_not_held_back(tokenizer):
    continuation_byte = tokenizer.encode("the聪")[-1]
    assert chunks(tokenizer, [continuation_byte] * 200) == ["\ufffd"] * 200 + [""]


def test_a_run_of_tokens_that_each_end_inside_a_character_streams():
    folder = byte_level_folder("openai-community/gpt2")
    token_ids = [47490] * 2500
    pieces = chunks(Tokenizer(folder), token_ids)
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert "".join(pieces) == theirs.decode(token_ids)
    assert all(pieces)


def test_a_word_keeps_its_space_after_a_prompt_that_ends_inside_a_character(tokenizer):
    word = tokenizer.encode("hello world")[-1]
    assert "".join(chunks(tokenizer, [word], prompt=tokenizer.encode("聪")[:-1])) == " world"


@pytest.mark.parametrize("make", [sentencepiece_tokenizer, gemma_tokenizer])
def test_fallback_bytes_decode_as_the_library_decodes_them(tmp_path, make):
    theirs, rng = make(), random.Random(0)
    ours = Tokenizer(save_sentencepiece(tmp_path, theirs))
    words = [[token] for token in range(259, theirs.get_vocab_size())]
    valid = [text.encode() for text in (" ", "\n\n", "é聪🐈")]
    invalid = [b"\x80" + "a聪".encode(), b"\xe8\x81", b"\xe8a", b"\xed\xa0\x80", b"\xf0" * 40]
    runs = [[3 + byte for byte in data] for data in valid + invalid]
    for _ in range(200):
        parts = [rng.choice([[], *runs]) + rng.choice(words) for _ in range(5)]
        token_ids = [token for part in parts for token in part]
        assert "".join(chunks(ours, token_ids)) == theirs.decode(token_ids)


def test_an_invalid_fallback_byte_spares_the_characters_before_it(tmp_path):
    tokenizer = Tokenizer(save_sentencepiece(tmp_path))
    assert "".join(chunks(tokenizer, tokenizer.encode("the聪明")[:-1])) == "the聪\ufffd\ufffd"


def test_an_added_token_has_the_bytes_that_it_decodes_to(tmp_path):
    theirs = gemma_tokenizer()
    ours = Tokenizer(save_sentencepiece(tmp_path, theirs))
    assert ours.token_bytes(theirs.token_to_id("▁▁▁▁")) == b"    "


def test_random_tokens_give_one_text_however_they_are_grouped(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        token_ids = rng.choices(range(320), k=60)  # mostly single bytes
        texts = {"".join(chunks(tokenizer, token_ids, size)) for size in (1, 2, 7, 60)}
        assert len(texts) == 1


def test_random_bytes_decode_as_the_library_decodes_them():
    folder, rng = byte_level_folder(), random.Random(0)
    ours, theirs = Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    broken = [token for token in range(1000) if "\ufffd" in theirs.decode([token])]
    for population in (range(320), broken):
        for _ in range(100):
            token_ids = rng.choices(population, k=60)
            assert "".join(chunks(ours, token_ids)) == theirs.decode(token_ids)
