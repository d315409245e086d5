"""`trtstack run`, as a process."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest

from api.scripted_model import ENDLESS, TEXT
from support.checkpoints import SMOLLM2, edit_json

TRTSTACK = [sys.executable, "-m", "trtstack"]


def trtstack_command(*args, stdin=b"", python_options=()):
    command = [sys.executable, *python_options, "-m", "trtstack", *map(str, args)]
    process = subprocess.run(command, input=stdin, capture_output=True, timeout=120)
    return process.returncode, process.stdout.decode(), process.stderr.decode()


@contextlib.contextmanager
def started(*args, stdin=subprocess.DEVNULL):
    with subprocess.Popen(
        [*TRTSTACK, *map(str, args)],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a job may ignore it
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def endless_engine(scripted_engine, copy_of):
    engine = copy_of(scripted_engine)
    edit_json(engine / "config.json", eos_token_ids=[])
    return engine


def test_version_and_help():
    assert trtstack_command("--version") == (0, f"trtstack {version('trtstack')}\n", "")
    status, output, _ = trtstack_command()
    assert status == 0 and all(name in output for name in ("build", "run", "inspect", "doctor"))


@pytest.mark.real_model
def test_a_real_model_answers_with_no_heavy_import(engine_for):
    engine, question = engine_for(SMOLLM2, qformat="int4"), "What is the capital of France?"
    status, answer, imports = trtstack_command(
        "run", engine, question, "--max-tokens", 12, python_options=["-X", "importtime"]
    )
    assert status == 0 and "Paris" in answer
    packages = {line.rpartition("|")[2].strip().split(".")[0] for line in imports.splitlines()}
    assert "tokenizers" in packages
    heavy = {"torch", "transformers", "onnx", "onnx_ir", "huggingface_hub", "numpy", "asyncio"}
    assert not packages & {*heavy, "trtstack_builder", "rich"}


def test_only_the_answer_goes_to_stdout(scripted_engine):
    assert trtstack_command("run", scripted_engine, "the cat") == (0, TEXT + "\n", "")
    assert trtstack_command("run", scripted_engine, "the cat", "--stop", "e")[1] == "abcd\n"
    _, answer, note = trtstack_command("run", scripted_engine, "ab", "--raw", "--max_tokens", 3)
    assert answer == "cde\n" and "--max-tokens" in note


def test_piped_text_may_come_from_windows(scripted_engine):
    piped = "xyz\r\n".encode("utf-8-sig")
    assert trtstack_command("run", scripted_engine, "--raw", stdin=piped)[1] == TEXT[26:] + "\n"


def test_a_seed_repeats_a_sample(scripted_engine):
    hot = ["run", scripted_engine, "a", "--temperature", 5, "--max-tokens", 30]
    first, again, other = (trtstack_command(*hot, "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == again != other


def test_a_model_is_built_once(scripted_checkpoint):
    command = ["run", scripted_checkpoint, "the cat", "--dtype", "bfloat16", "--target", "cpu"]
    status, answer, progress = trtstack_command(*command)
    assert (status, answer) == (0, TEXT + "\n") and "Building" in progress
    assert trtstack_command(*command) == (0, answer, "")


def test_interactive_chat_keeps_and_clears_its_history(engine_with_script):
    # The prompt's last letter, and so the answer's first, tells how many messages there are.
    engine = engine_with_script(chat_template="{{ ' abcdef'[messages | length] }}")
    keyboard, terminal = pty.openpty()
    with started("run", engine, "--system", "hi", "--max-tokens", 1, stdin=terminal) as process:
        os.write(keyboard, b"one\n\ntwo\n/clear\nthree\n\x04")
        answers, _ = process.communicate(timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, answers) == (0, b"c\ne\nc\n")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGPIPE], ids=lambda ending: ending.name)
def test_ctrl_c_and_a_closed_pipe_are_quiet(endless_engine, ending):
    with started("run", endless_engine, "a", "--max-tokens", ENDLESS) as process:
        process.stdout.read(1)
        if ending == signal.SIGINT:
            process.send_signal(ending)
        else:
            process.stdout.close()
        assert (process.wait(timeout=60), process.stderr.read()) == (128 + ending, b"")


@pytest.mark.parametrize(
    ("args", "stdin", "complaint"),
    [
        (["walk"], b"", "No such command"),
        (["run", "./nowhere", "a"], b"", "./nowhere does not exist"),
        (["run", "", "a"], b"", "is empty"),
        (["run", "ENGINE"], b"", "there is no prompt"),
        (["run", "ENGINE"], b"caf\xe9", "not UTF-8"),
        (["run", "ENGINE", "a", "--temperature", "-1"], b"", "temperature"),
        (["run", "ENGINE", "a", "--threads", "0"], b"", "threads"),
        (["run", "ENGINE", "a", "--qformat", "int4"], b"", "already an engine"),
        (["run", "ENGINE", "a", "--raw", "--system", "s"], b"", "--system"),
        (["run", "ENGINE"], b"z" * 70_000, "65536"),
        (["run", "DAMAGED", "a"], b"", "rank0.engine"),
        (["run", "NO_TOKENIZER", "a"], b"", "no tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line(scripted_engine, random_engine, copy_of, args, stdin, complaint):
    engines = {"ENGINE": scripted_engine, "NO_TOKENIZER": random_engine}
    if "DAMAGED" in args:
        engines["DAMAGED"] = copy_of(scripted_engine)
        with (engines["DAMAGED"] / "rank0.engine").open("r+b") as file:
            file.write(b"garbage!")
    status, output, error = trtstack_command(*(engines.get(a, a) for a in args), stdin=stdin)
    assert status in (1, 2) and output == ""
    [line] = error.splitlines()
    assert line.startswith("error: ") and complaint in line
