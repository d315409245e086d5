"""Builds that are killed, run out of disk or race.

tests/builder/test_engine_dir.py covers what a build does to the files that are in its way.
"""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from robustness.stored import ONE_RANK, TWO_RANKS
from support.checkpoints import TINY_CONFIGS
from trtstack import LLM, SamplingParams, StructuredOutputsParams
from trtstack.engine import Engine, EngineError
from trtstack.engine.hashes import verify_hashes
from trtstack.executor import Executor
from trtstack_builder import BuildOptions, build_engine

RANDOM = BuildOptions(random_weights=True)


@pytest.fixture
def model(tmp_path):
    """With no tokenizer, so that its engine lacks files that the stored one has."""
    (folder := tmp_path / "model").mkdir()
    config = TINY_CONFIGS["llama"] | {"architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def engine(tmp_path):
    return shutil.copytree(ONE_RANK, tmp_path / "engines" / "served")


def run_build(model, engine, *options, after):
    """Runs the command in a process that first runs the code `after`."""
    script = f"from trtstack.cli import main\n{after}\nmain()"
    arguments = ["build", model, "-o", engine, "--target", "cpu", "--random-weights", *options]
    return subprocess.run(
        [sys.executable, "-B", "-c", script, *arguments],
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_write_that_fails_gives_one_line_and_leaves_the_old_engine(model, engine):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    build = run_build(model, engine, after=limit)
    error = build.stderr
    assert build.returncode == 1 and "Traceback" not in error
    assert error.splitlines()[-1].startswith(f"error: cannot build {engine}")
    assert list(engine.parent.iterdir()) == [engine]
    assert Engine.open(engine).config == Engine.open(ONE_RANK).config
    verify_hashes(Engine.open(engine))


def test_a_kill_while_files_are_replaced_leaves_no_mixture_that_opens(model, engine):
    build_engine(model, engine, BuildOptions(random_weights=True, dtype="bfloat16"))
    (engine / "notes.txt").write_text("mine")  # so the folder cannot be exchanged in one step
    kill = (
        "import signal, sys\n"
        f"last = {str(engine / 'config.json')!r}\n"
        "sys.addaudithook(lambda event, names: event == 'os.rename' and str(names[1]) == last"
        " and str(names[0]).endswith('/config.json') and signal.raise_signal(signal.SIGKILL))"
    )
    build = run_build(model, engine, "--dtype", "float16", after=kill)
    assert build.returncode == -signal.SIGKILL
    with pytest.raises(EngineError, match="rebuild it"):
        Engine.open(engine)
    with pytest.raises(RuntimeError, match="trtstack build"):
        Executor(engine)

    build_engine(model, engine, RANDOM)
    verify_hashes(Engine.open(engine))
    assert (engine / "notes.txt").read_text() == "mine"
    assert list(engine.parent.iterdir()) == [engine]


@pytest.mark.parametrize("in_place", [False, True])
def test_racing_builds_do_not_harm_the_engine_being_served(model, engine, in_place):
    def answers(llm):
        guided = StructuredOutputsParams(regex="[a-f]{8}")
        params = [SamplingParams(seed=1, structured_outputs=each) for each in (None, guided)]
        conversation = [{"role": "user", "content": "Hello"}]
        return [output.outputs[0].text for output in llm.chat([conversation] * 2, params)]

    if in_place:
        (engine / "notes.txt").write_text("mine")
    with LLM(engine, num_threads=1) as served, LLM(ONE_RANK, num_threads=1) as untouched:
        with ThreadPoolExecutor() as pool:
            options = [RANDOM, BuildOptions(random_weights=True, tp_size=2)]
            list(pool.map(partial(build_engine, model, engine), options))
        assert answers(served) == answers(untouched)

    files = {"config.json", *verify_hashes(Engine.open(engine))}
    assert {path.name for path in engine.iterdir()} - {"notes.txt"} == files
    assert "tokenizer.json" not in files and list(engine.parent.iterdir()) == [engine]


def test_an_engine_that_is_replaced_while_it_opens_is_refused(engine, monkeypatch):
    def replace_and_open(*arguments, **keywords):
        shutil.rmtree(engine)
        shutil.copytree(TWO_RANKS, engine)
        return Executor(*arguments, **keywords)

    monkeypatch.setattr("trtstack.llm.llm.Executor", replace_and_open)
    with pytest.raises(EngineError, match="open it again"):
        LLM(engine)
