"""A model given in place of an engine is built once."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

import trtstack_builder
from robustness.stored import ONE_RANK, flip_a_bit
from support.checkpoints import edit_json
from trtstack import LLM
from trtstack.engine import Engine
from trtstack.llm.engine_cache import find_or_build_engine


@pytest.fixture
def builds(capsys):
    """builds(model, **options) -> how many builds finding its engine took."""

    def count(model, **options):
        Engine.open(find_or_build_engine(model, target="cpu", **options))
        return capsys.readouterr().err.count("Building")

    return count


def test_what_matters_rebuilds_and_nothing_else_does(builds, copy_of, tiny_gpt2, monkeypatch):
    checkpoint = copy_of(tiny_gpt2)
    monkeypatch.chdir(checkpoint.parent)
    assert builds(checkpoint) == 1
    (checkpoint / "notes.txt").write_text("not part of the model")
    assert builds(checkpoint.name) == builds(checkpoint, qformat="full_prec") == 0
    assert [builds(checkpoint, qformat="int8"), builds(checkpoint)] == [1, 0]
    edit_json(checkpoint / "config.json", eos_token_id=7)
    assert builds(checkpoint) == 1
    os.utime(checkpoint / "model.safetensors", (0, 0))
    assert builds(checkpoint) == 0
    flip_a_bit(checkpoint / "model.safetensors")
    assert [builds(checkpoint), builds(checkpoint)] == [1, 0]
    with LLM(checkpoint, target="cpu") as llm:
        assert llm.engine.eos_token_ids == [7]


def test_random_weights_are_built_once(builds, tiny_llama):
    assert [builds(tiny_llama, random_weights=True) for _ in range(2)] == [1, 0]


def test_a_borrowed_tokenizer_is_followed(builds, tiny_llama, copy_of):
    folder = copy_of(ONE_RANK)
    assert [builds(tiny_llama, tokenizer=str(folder)) for _ in range(2)] == [1, 0]
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert builds(tiny_llama, tokenizer=str(folder)) == 1


def test_a_damaged_engine_is_rebuilt(builds, tiny_gpt2, engine_cache):
    builds(tiny_gpt2)
    [engine_file] = engine_cache.glob("*/rank0.engine")
    engine_file.write_bytes(b"cut short")
    assert builds(tiny_gpt2) == 1
    flip_a_bit(engine_file)
    assert builds(tiny_gpt2) == 1


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "config.json"])
def test_changed_text_is_kept_and_the_engine_rebuilt(name, builds, tiny_llama, engine_cache):
    builds(tiny_llama, tokenizer=str(ONE_RANK))
    [path] = engine_cache.glob(f"*/{name}")
    path.write_text("mine")
    assert [builds(tiny_llama, tokenizer=str(ONE_RANK)) for _ in range(2)] == [1, 0]
    [kept] = engine_cache.glob(f"*.changed-*/{name}")
    assert kept.read_text() == "mine" != path.read_text()
    assert list(engine_cache.glob("*/*.engine")) == [path.with_name("rank0.engine")]


def test_a_change_to_the_builders_code_rebuilds(builds, tiny_gpt2, tmp_path, monkeypatch):
    builds(tiny_gpt2)
    spec = trtstack_builder.__spec__
    code = shutil.copytree(Path(spec.origin).parent, tmp_path / "code")
    monkeypatch.setattr(spec, "origin", str(code / "__init__.py"))
    assert builds(tiny_gpt2) == 0
    with (code / "quantize" / "rounding.py").open("a") as file:
        file.write("ROUNDS_TO_EVEN = False\n")
    assert [builds(tiny_gpt2), builds(tiny_gpt2)] == [1, 0]


def test_the_cache_is_private_and_one_that_is_not_is_refused(builds, tiny_gpt2, engine_cache):
    umask = os.umask(0)
    try:
        builds(tiny_gpt2)
    finally:
        os.umask(umask)
    assert engine_cache.stat().st_mode & 0o777 == 0o700
    assert not any(path.stat().st_mode & 0o022 for path in engine_cache.rglob("*"))
    [engine] = engine_cache.glob("*/rank0.engine")
    for folder in (engine_cache, engine.parent):
        folder.chmod(0o1777)
        with pytest.raises(ValueError, match=f"other users can write to {folder}"):
            builds(tiny_gpt2)
        folder.chmod(0o755)
    assert builds(tiny_gpt2) == 0


def test_callers_that_start_together_share_one_build(tiny_gpt2, capsys):
    with ThreadPoolExecutor(3) as pool:
        engines = set(pool.map(lambda m: find_or_build_engine(m, target="cpu"), [tiny_gpt2] * 3))
    assert len(engines) == capsys.readouterr().err.count("Building") == 1


def test_a_hub_model_follows_its_download(builds, tiny_gpt2, copy_of, tmp_path, monkeypatch):
    download = copy_of(tiny_gpt2)
    repository = tmp_path / "hub" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "snapshots").mkdir()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for commit in ("a" * 40, "b" * 40):
        (repository / "snapshots" / commit).symlink_to(download)
        (absent := repository / ".no_exist" / commit).mkdir(parents=True)
        (absent / "tokenizer.json").touch()  # the hub has said that there is none
        (repository / "refs" / "main").write_text(commit)
        assert [builds("someone/tiny"), builds("someone/tiny")] == [1, 0]
    (download / "chat_template.jinja").write_text("{{ messages }}")  # as once it is online
    assert [builds("someone/tiny"), builds("someone/tiny")] == [1, 0]

    repository.rename(tmp_path / "deleted")
    program = (
        "import sys, trtstack; trtstack.LLM('someone/tiny', target='cpu')\n"
        "assert 'trtstack_builder' not in sys.modules"
    )
    offline = os.environ | {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", program], env=offline, check=True)


def test_mistakes_are_explained(random_engine, tmp_path):
    with pytest.raises(ValueError, match="already an engine, so qformat cannot apply"):
        LLM(random_engine, qformat="int4")
    with pytest.raises(ValueError, match="nowhere does not exist"):
        LLM(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="built with --tp-size 1, so it cannot run on 2"):
        LLM(random_engine, tensor_parallel_size=2)
    with pytest.raises(TypeError, match="parallel_size"):
        LLM(random_engine, parallel_size=2)
