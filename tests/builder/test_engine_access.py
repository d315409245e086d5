"""A new engine is no wider than its checkpoint, and a rebuilt one keeps its owner and modes."""

import os
import shutil
import stat

import pytest

from robustness.stored import ONE_RANK
from trtstack import quality
from trtstack_builder import BuildOptions, build_engine


def modes_in(folder):
    """The folder's, and its files'."""
    files = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    return stat.S_IMODE(folder.stat().st_mode), files


@pytest.fixture
def checkpoint(tiny_llama, copy_of):
    (folder := copy_of(tiny_llama)).chmod(0o755)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    for path in folder.iterdir():
        path.chmod(0o644)
    umask = os.umask(0o022)
    yield folder
    os.umask(umask)


@pytest.fixture
def build(checkpoint, tmp_path):
    return lambda progress=None: build_engine(checkpoint, tmp_path / "e", BuildOptions(), progress)


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        ("model.safetensors", 0o644, (0o755, {0o644})),
        ("model.safetensors", 0o640, (0o750, {0o640})),
        ("model.safetensors", 0o600, (0o700, {0o600})),
        ("chat_template.jinja", 0o600, (0o700, {0o600})),
        (".", 0o700, (0o700, {0o600})),
    ],
)
def test_an_engine_is_no_wider_than_its_source(checkpoint, build, name, mode, expected, tmp_path):
    def look_at_staging(*_):
        seen.update(modes_in(folder)[0] for folder in tmp_path.glob(".trtstack-build-*"))

    (checkpoint / name).chmod(mode)
    seen = set()
    assert modes_in(build(look_at_staging).path) == expected and seen == {0o700}


def test_a_wide_umask_lets_no_more_write_than_the_source_does(checkpoint, build):
    os.umask(0)  # `checkpoint` puts it back
    assert modes_in(build().path) == (0o755, {0o644})


def test_an_engine_is_no_wider_than_its_calibration_text(checkpoint, tmp_path):
    for path in (ONE_RANK / "tokenizer.json", ONE_RANK / "tokenizer_config.json"):
        shutil.copyfile(path, checkpoint / path.name)
    (text := tmp_path / "texts" / "mail.txt").parent.mkdir()
    text.write_text("for your eyes only " * 9)
    text.chmod(0o640)
    asked = quality.QualityOptions(calib_text=text.parent, calib_size=1, calib_max_seq_length=64)
    built = quality.build_engine(checkpoint, tmp_path / "e", BuildOptions(qformat="int8"), asked)
    assert modes_in(built.path) == (0o750, {0o640})


@pytest.mark.parametrize("has_notes", [False, True], ids=["swapped", "in place"])
def test_a_rebuild_keeps_owner_and_modes(checkpoint, build, has_notes):
    (checkpoint / "model.safetensors").chmod(0o600)  # as safetensors saves it
    engine = build().path
    if has_notes:
        (engine / "notes.txt").write_text("mine")
    owner = (4242, 4243) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for path in (engine, *engine.iterdir()):
        os.chown(path, *owner)
        path.chmod(0o2750 if path.is_dir() else 0o440)
    build()
    assert modes_in(engine) == (0o2750, {0o440})
    assert {(p.stat().st_uid, p.stat().st_gid) for p in (engine, *engine.iterdir())} == {owner}


def test_a_private_checkpoint_does_not_inherit_a_public_ones_readers(checkpoint, build):
    build()
    (checkpoint / "model.safetensors").chmod(0o600)
    result = build()
    assert modes_in(result.path) == (0o755, {0o600}) and "more private" in result.notices[-1]
