"""An edit to an engine counts once it is sealed, and no build loses it."""

import json
import shutil

import pytest

from robustness.stored import ONE_RANK, flip_a_bit
from trtstack import LLM
from trtstack.engine import Engine, EngineError
from trtstack.engine.hashes import seal
from trtstack_builder import BuildError, BuildOptions, build_engine

MINE = "mine: {{ messages[0].content }}"


def prompt_of(engine):
    with LLM(engine, num_threads=1) as llm:
        return llm.chat_prompt([{"role": "user", "content": "hi"}])["prompt"]


@pytest.fixture
def checkpoint(tiny_llama, copy_of):
    folder = copy_of(tiny_llama)
    shutil.copy(ONE_RANK / "tokenizer.json", folder)
    (folder / "chat_template.jinja").write_text("{{ 'theirs' }}")
    return folder


@pytest.fixture
def engine(checkpoint, tmp_path):
    return build_engine(checkpoint, tmp_path / "engine", BuildOptions()).path


def test_an_engine_of_the_first_release_keeps_its_edited_template(copy_of, trtstack):
    ((engine := copy_of(ONE_RANK)) / "chat_template.jinja").write_text(MINE)
    with pytest.raises(EngineError, match=f"trtstack seal {engine}"):
        prompt_of(engine)
    (engine / "config.json").chmod(0o640)
    assert trtstack("seal", engine)[:2] == (0, "Recorded your changes to chat_template.jinja\n")
    assert prompt_of(engine) == "mine: hi" and trtstack("inspect", engine, "--verify")[0] == 0
    assert (engine / "config.json").stat().st_mode & 0o777 == 0o640
    assert trtstack("seal", engine)[:2] == (0, "Nothing has changed\n")


def test_damaged_weights_cannot_be_sealed(engine, trtstack):
    (engine / "chat_template.jinja").write_text(MINE)
    flip_a_bit(engine / "rank0.engine")
    before = (engine / "config.json").read_text()
    status, _, error = trtstack("seal", engine)
    assert status == 1 and "rank0.engine" in error
    assert (engine / "config.json").read_text() == before


def test_only_what_is_listed_is_read(engine, checkpoint, capfd):
    (checkpoint / "chat_template.jinja").unlink()
    build_engine(checkpoint, engine, BuildOptions())
    (engine / "chat_template.jinja").write_text(MINE)
    build_engine(checkpoint, engine, BuildOptions(qformat="int8"))
    with pytest.raises(ValueError, match="no chat template"):
        prompt_of(engine)
    assert "chat_template.jinja is no part of the engine" in capfd.readouterr().err
    assert seal(engine) == ["chat_template.jinja"] and prompt_of(engine) == "mine: hi"


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_build_does_not_lose_an_edited_template(engine, checkpoint, is_sealed, trtstack):
    (engine / "chat_template.jinja").write_text(MINE)
    assert not is_sealed or trtstack("seal", engine)[0] == 0
    with pytest.raises(BuildError, match=r"lose the changes made to chat_template\.jinja"):
        build_engine(checkpoint, engine, BuildOptions(), lambda *_: pytest.fail("it is late"))
    shutil.copy(engine / "chat_template.jinja", checkpoint)
    build_engine(checkpoint, engine, BuildOptions())
    assert prompt_of(engine) == "mine: hi"


def test_a_build_does_not_lose_an_edit_made_while_it_runs(engine, checkpoint):
    template = engine / "chat_template.jinja"
    with pytest.raises(BuildError, match="lose the changes"):
        build_engine(checkpoint, engine, BuildOptions(), lambda *_: template.write_text(MINE))
    assert template.read_text() == MINE


def test_an_edited_config(engine, checkpoint, trtstack):
    config = engine / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_ids": [5]}))
    for _ in ("unsealed", "sealed"):
        with pytest.raises(BuildError, match=r"config\.json has been changed"):
            build_engine(checkpoint, engine, BuildOptions())
        assert trtstack("seal", engine)[0] == 0
    assert Engine.open(engine).eos_token_ids == [5] and prompt_of(engine) == "theirs"


def test_a_deletion_is_an_edit(engine, checkpoint, trtstack):
    (engine / "chat_template.jinja").unlink()
    with pytest.raises(EngineError, match=r"jinja is missing.*trtstack seal"):
        Engine.open(engine)
    assert trtstack("seal", engine)[0] == 0
    (checkpoint / "chat_template.jinja").write_text(MINE)
    with pytest.raises(BuildError, match=r"would lose the changes made to chat_template\.jinja"):
        build_engine(checkpoint, engine, BuildOptions())
    (checkpoint / "chat_template.jinja").unlink()
    assert "edited" not in Engine.open(build_engine(checkpoint, engine, BuildOptions()).path).config


@pytest.mark.parametrize(
    ("name", "named"), [("chat_template.jinja", "is broken"), ("tokenizer.json", "cannot be read")]
)
def test_what_cannot_be_loaded_is_not_sealed(engine, name, named, trtstack):
    before = (engine / "config.json").read_bytes()
    (engine / name).write_text("{% if")
    status, _, error = trtstack("seal", engine)
    assert status == 1 and named in error and (engine / "config.json").read_bytes() == before
