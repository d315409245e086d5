"""examples/cpp: a program that runs an engine with no Python."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROMPT = [5, 17, 203, 41]


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def generate(program, engine):
    done = run(program, engine, 12, *PROMPT)
    assert done.returncode == 0, done.stderr
    return [int(token) for token in done.stdout.split()]


@pytest.fixture(scope="module")
def program():
    build = Path(os.environ.get("TRTSTACK_BUILD_DIR", ROOT / "build/dev"))
    path = build / "examples/cpp/generate_example"
    assert path.exists(), f"{path} is missing: run `make build`"
    return path


@pytest.fixture(scope="module")
def engine(engine_for, tiny_llama):
    return engine_for(tiny_llama, dtype="float32")


@pytest.fixture(scope="module")
def expected(tiny_llama):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)
    return tokens[0, len(PROMPT) :].tolist()


def test_streams_what_transformers_generates(program, engine, expected):
    assert generate(program, engine) == expected


def test_links_no_python(program):
    libraries = run("readelf", "--dynamic", program).stdout
    assert "libc.so" in libraries
    assert "libpython" not in libraries


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((4, 300), "token id 300"), ((4, "five"), "'five'"), ((0, 1), "max_tokens")],
)
def test_bad_input_is_named(program, engine, arguments, cause):
    done = run(program, engine, *arguments)
    assert done.returncode == 1
    assert cause in done.stderr


def test_a_missing_engine_is_named(program, tmp_path):
    done = run(program, tmp_path / "absent", 4, 1)
    assert done.returncode == 1
    assert "absent" in done.stderr


@pytest.mark.slow
def test_builds_as_a_project_of_its_own(tmp_path, engine, expected):
    configure = ("-S", ROOT / "examples/cpp", "-B", tmp_path, "-G", "Ninja", "-DTRTSTACK_CUDA=OFF")
    for arguments in (configure, ("--build", tmp_path, "--target", "generate_example")):
        done = run("cmake", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
    assert generate(tmp_path / "generate_example", engine) == expected
