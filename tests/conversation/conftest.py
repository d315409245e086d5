import functools

import pytest
import tokenizers

from api.text_fixtures import byte_level_folder
from trtstack.text import Tokenizer


@pytest.fixture(scope="session")
def smol_tokenizer(tmp_path_factory):
    """SmolLM2's, with more added tokens."""

    @functools.cache
    def make(plain=(), special=()):
        if not plain and not special:
            return Tokenizer(byte_level_folder())
        saved = tokenizers.Tokenizer.from_file(str(byte_level_folder() / "tokenizer.json"))
        saved.add_tokens(list(plain))
        saved.add_special_tokens(list(special))
        folder = tmp_path_factory.mktemp("tokenizer")
        saved.save(str(folder / "tokenizer.json"))
        return Tokenizer(folder)

    return make
