"""An engine's SentencePiece tokenizer gives the ids of transformers', which edits the file."""

import pytest
from transformers import AutoTokenizer

from api.text_fixtures import save_sentencepiece
from trtstack.text import Tokenizer
from trtstack_builder import BuildOptions, build_engine

TEXTS = ["the cat", " the cat", "<s>the mat</s> hello<s>world", "hello  聪\n"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"legacy": True}),
        ("llama", {"legacy": False, "add_prefix_space": False}),
        ("mistral", {"legacy": False}),
        ("mixtral", {"legacy": False}),
        ("phi3", {"legacy": False}),
    ],
)
def test_leading_spaces(tiny_checkpoint, copy_of, tmp_path, family, settings):
    folder = copy_of(tiny_checkpoint(family))
    save_sentencepiece(folder, tokenizer_class="LlamaTokenizer", **settings)
    ours = Tokenizer(build_engine(folder, tmp_path / "engine", BuildOptions()).path)
    theirs = AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
