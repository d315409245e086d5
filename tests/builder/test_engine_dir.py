"""An engine appears whole, and nobody's files are lost."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest

from trtstack.engine import Engine
from trtstack_builder import BuildError, BuildOptions, build_engine

INT8 = BuildOptions(qformat="int8")


def snapshot(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def engine(tmp_path, tiny_llama):
    return build_engine(tiny_llama, tmp_path / "engines" / "tiny", BuildOptions()).path


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_build_changes_nothing(failure, engine, tiny_llama):
    def fail_midway(stage, done, total):
        if done > total / 2:
            raise failure

    before = snapshot(engine.parent)
    with pytest.raises(BuildError if isinstance(failure, OSError) else KeyboardInterrupt):
        build_engine(tiny_llama, engine, INT8, fail_midway)
    assert snapshot(engine.parent) == before


def test_a_killed_build_harms_nothing_and_the_next_clears_up(engine, tiny_llama):
    script = (
        "import signal, sys, trtstack_builder as b\n"
        "b.build_engine(*sys.argv[1:], b.BuildOptions(qformat='int8'),"
        " lambda stage, done, total: done and signal.raise_signal(signal.SIGKILL))"
    )
    before = snapshot(engine)
    killed = subprocess.run([sys.executable, "-c", script, tiny_llama, engine], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert snapshot(engine) == before and len(list(engine.parent.iterdir())) == 2
    build_engine(tiny_llama, engine, INT8)
    assert list(engine.parent.iterdir()) == [engine]


def test_rebuilding_leaves_an_open_engine_file_alone(engine, tiny_llama):
    before = (engine / "rank0.engine").read_bytes()
    with (engine / "rank0.engine").open("rb") as served:
        build_engine(tiny_llama, engine, INT8)
        assert served.read() == before
    assert Engine.open(engine).qformat == "int8"


def test_a_users_files_survive_and_the_old_engines_do_not(tmp_path, tiny_llama, copy_of):
    (with_template := copy_of(tiny_llama)).joinpath("chat_template.jinja").write_text("{{ old }}")
    engine = build_engine(with_template, tmp_path / "engine", BuildOptions()).path
    (engine / "notes").mkdir()
    (engine / "notes" / "timings.txt").write_text("mine")
    build_engine(tiny_llama, engine, INT8)
    assert sorted(snapshot(engine)) == ["config.json", "notes", "notes/timings.txt", "rank0.engine"]
    assert (engine / "notes" / "timings.txt").read_text() == "mine"
    assert Engine.open(engine).qformat == "int8"


def test_a_users_file_is_not_replaced_by_one_of_the_same_name(engine, tiny_llama, copy_of):
    (with_template := copy_of(tiny_llama)).joinpath("chat_template.jinja").write_text(
        "{{ theirs }}"
    )
    (engine / "chat_template.jinja").write_text("mine")
    with pytest.raises(BuildError, match=r"would overwrite chat_template\.jinja"):
        build_engine(with_template, engine, INT8)
    assert (engine / "chat_template.jinja").read_text() == "mine"


@pytest.mark.parametrize(
    "files",
    [
        {"thesis.tex": "mine"},
        {"config.json": '{"model_type": "llama"}', "model.safetensors": "a checkpoint"},
        {"config.json": json.dumps({"pretrained_config": {}}), "rank0.engine": "TensorRT-LLM's"},
    ],
)
def test_a_folder_that_is_not_an_engine_is_left_alone(files, tmp_path, tiny_llama):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(BuildError, match="is not a trtstack engine"):
        build_engine(tiny_llama, tmp_path, INT8)
    assert snapshot(tmp_path) == {name: text.encode() for name, text in files.items()}


def test_a_file_in_the_way_is_left_alone(tmp_path, tiny_llama):
    (tmp_path / "file").write_text("mine")
    for destination in (tmp_path / "file", tmp_path / "file" / "engine"):
        with pytest.raises(BuildError, match=r"[Nn]ot a (folder|directory)|File exists"):
            build_engine(tiny_llama, destination, INT8)
    assert snapshot(tmp_path) == {"file": b"mine"}


def test_building_into_the_working_directory_keeps_it(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in (BuildOptions(), INT8):
        build_engine(tiny_llama, ".", options)
    assert Engine.open(".").qformat == "int8"
    assert sorted(snapshot(tmp_path)) == ["config.json", "rank0.engine"]


def test_a_link_to_an_engine_stays_a_link(engine, tmp_path, tiny_llama):
    (link := tmp_path / "current").symlink_to(engine)
    build_engine(tiny_llama, link, INT8)
    assert link.is_symlink() and Engine.open(engine).qformat == "int8"


def test_builds_that_race_leave_one_whole_engine(tmp_path, tiny_llama):
    def build(qformat):
        build_engine(tiny_llama, tmp_path / "engine", BuildOptions(qformat=qformat))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(build, ["full_prec", "fp8", "int8", "int4"]))
    recorded = Engine.open(tmp_path / "engine").config["files"]["rank0.engine"]["sha256"]
    assert sha256((tmp_path / "engine" / "rank0.engine").read_bytes()).hexdigest() == recorded
    assert [path.name for path in tmp_path.iterdir()] == ["engine"]


@pytest.mark.parametrize("name", ["lost+found", ".gitkeep", ".DS_Store"])
def test_what_systems_leave_in_an_empty_folder_is_no_obstacle(name, tmp_path, tiny_llama):
    (tmp_path / name).write_text("theirs")
    for options in (BuildOptions(), INT8):
        build_engine(tiny_llama, tmp_path, options)
    assert set(snapshot(tmp_path)) == {name, "config.json", "rank0.engine"}


def test_a_bind_mount_is_rebuilt_in_place(engine, tiny_llama, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("this user cannot make a mount namespace")
    (mounted := tmp_path / "mounted").mkdir()
    script = 'mount --bind "$1" "$2" && "$0" -m trtstack build "$3" -o "$2" --target cpu $4'
    arguments = [sys.executable, engine, mounted, tiny_llama, "--qformat=int8"]
    subprocess.run(["unshare", "-rm", "sh", "-c", script, *arguments], check=True)
    assert Engine.open(engine).qformat == "int8"


def test_an_engine_is_not_built_into_the_folder_that_it_is_read_from(engine, tiny_llama):
    shutil.copy(tiny_llama / "config.json", engine / "model.json")
    shutil.copy(tiny_llama / "model.safetensors", engine)
    with pytest.raises(BuildError, match="holds the checkpoint"):
        build_engine(engine / "model.json", engine, INT8)


def test_weights_that_change_during_the_build_fail_it(tiny_llama, copy_of, tmp_path):
    weights = copy_of(tiny_llama) / "model.safetensors"
    with pytest.raises(BuildError, match="changed during the build"):
        build_engine(weights.parent, tmp_path / "engine", INT8, lambda *_: weights.touch())
    assert not (tmp_path / "engine").exists()
