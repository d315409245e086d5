"""One server embeds, reranks and chats."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import SMOLLM2
from support.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "python" / "ask_folder.py"
MODELS = (SMOLLM2, "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
FILES = {
    "bakery.txt": "The bakery opens at six.\n\nIts rye bread rises overnight.",
    "ferry.md": "# Ferry\n\nThe ferry leaves from the north pier.\n\nBicycles travel free.",
    "pets/cat.txt": "Our office cat is named Biscuit.\n\nThe window faces a garden.",
    "long.txt": "1,2;" * 400,  # more tokens in a passage than the encoders take
    "ignored.bin": "Our office cat is named Rex.",
}


def ask(*arguments):
    command = [sys.executable, EXAMPLE, *arguments]
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


@pytest.mark.slow
@pytest.mark.real_model
def test_it_answers_from_the_right_file(engine_for, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    engines = [engine_for(model, qformat="int8") for model in MODELS]
    names = ["--served-model-name", "embedder", "--served-model-name", "reranker"]
    with Server(*engines, *names) as server:
        process = ask(tmp_path, "What is the name of the office cat?", "--url", server.url)
        assert (process.returncode, process.stderr) == (0, "")
        for name in ("embedder", "reranker"):
            assert server.metric("prompt_tokens_total", model=name) > 0
    assert "Biscuit" in process.stdout
    assert "\nFrom: pets/cat.txt" in process.stdout


def test_a_folder_with_no_text_is_refused(tmp_path):
    process = ask(tmp_path, "Why?")
    assert process.returncode == 2
    assert "has no .txt or .md file" in process.stderr
