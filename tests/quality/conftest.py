import random
import shutil

import pytest

from api.text_fixtures import save_sentencepiece
from support.checkpoints import edit_tensors

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"


@pytest.fixture(scope="session")
def model(tiny_checkpoint, tmp_path_factory):
    """A small Llama with a tokenizer, biases, and the few loud channels that real models have."""
    plain = tiny_checkpoint(
        "llama",
        vocab_size=320,
        hidden_size=128,
        intermediate_size=192,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=128,
        mlp_bias=True,
    )
    folder = shutil.copytree(plain, tmp_path_factory.mktemp("quality") / "model")

    def add_loud_channels(tensors):
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[::16] *= 8
            elif name.endswith(tuple(f"{x}_proj.weight" for x in ("q", "k", "v", "gate", "up"))):
                tensor /= 3

    edit_tensors(folder, add_loud_channels)
    return save_sentencepiece(folder, chat_template=TEMPLATE)


@pytest.fixture
def text_file(tmp_path):
    """text_file(seed, letters) -> a file of random letters, each about one token."""

    def write(seed, letters=2000):
        path = tmp_path / f"text-{seed}.txt"
        path.write_text("".join(random.Random(seed).choices("abcdefghijklmnop .", k=letters)))
        return path

    return write
