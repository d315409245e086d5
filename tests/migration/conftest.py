import pytest

from api.text_fixtures import save_sentencepiece
from support.checkpoints import save_tiny_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A random Llama with a tokenizer, and room for the lengths of NVIDIA's recipes."""
    folder = tmp_path_factory.mktemp("model")
    save_tiny_checkpoint(folder, "llama", vocab_size=320, max_position_embeddings=4096)
    return save_sentencepiece(folder)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "engine-cache"))
    monkeypatch.chdir(tmp_path)
