"""Whatever happens to a file in use, an answer is the engine's own or an error with its name."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from robustness.stored import ONE_RANK, TWO_RANKS, flip_a_bit
from trtstack import LLM, SamplingParams
from trtstack.executor import KvCacheConfig
from trtstack.llm import RequestError

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=1)


def answer(llm):
    output = llm.generate("Hello", GREEDY)[0].outputs[0]
    return output.token_ids, output.cumulative_logprob


def put_another_in_its_place(file):
    shutil.copy(ONE_RANK / "rank0.engine", file.with_name("new")).rename(file)


HARMFUL = {
    "truncated": lambda file: os.truncate(file, 0),
    "copied over": lambda file: shutil.copyfile(ONE_RANK / "rank0.engine", file),
    "one bit, same size and time": flip_a_bit,
}
HARMLESS = {
    "deleted": lambda file: shutil.rmtree(file.parent),
    "replaced": put_another_in_its_place,
    "linked": lambda file: file.with_name("link").hardlink_to(file),
    "touched": lambda file: file.touch(),
    "chmod": lambda file: file.chmod(0o400),
    "copied over by itself": lambda file: shutil.copyfile(TWO_RANKS / file.name, file),
}


@pytest.mark.parametrize("change", HARMFUL)
def test_a_changed_file_stops_the_engine_and_is_named(change, copy_of, capfd):
    file = copy_of(TWO_RANKS) / "rank1.engine"
    with LLM(file.parent, num_threads=1) as llm:
        answer(llm)
        HARMFUL[change](file)
        for _ in range(2):
            with pytest.raises(RequestError, match=f"{file} was written over"):
                answer(llm)
        assert str(file) in llm.failure()
    assert capfd.readouterr().err.count(str(file)) == 1


@pytest.mark.parametrize("change", HARMLESS)
def test_the_old_engine_goes_on(change, copy_of):
    file = copy_of(TWO_RANKS) / "rank1.engine"
    with LLM(file.parent, num_threads=1) as llm:
        before = answer(llm)
        HARMLESS[change](file)
        assert answer(llm) == before


def test_a_changed_file_gives_nothing_to_a_tier(copy_of, tmp_path):
    engine, prompt = copy_of(ONE_RANK), "abcdefghij" * 10
    tiers = {"kv_cache_config": KvCacheConfig(disk_cache_path=tmp_path / "kv"), "num_threads": 1}
    with LLM(engine, **tiers) as llm, pytest.raises(RequestError, match="written over"):
        flip_a_bit(engine / "rank0.engine")
        llm.generate(prompt, GREEDY)
    with pytest.raises(RuntimeError, match="hash"):
        LLM(engine, **tiers)
    cached = []
    for _ in range(2):
        with LLM(ONE_RANK, **tiers) as llm:
            cached.append(llm.generate(prompt, GREEDY)[0].num_cached_tokens)
    assert cached == [0, 96]


def test_truncation_during_a_step_is_no_bus_error_but_other_files_still_are(copy_of):
    program = """
import mmap, os, sys
from trtstack import LLM, SamplingParams
llm = LLM(sys.argv[1], num_threads=1)
try:
    for _ in llm.stream("Hello", SamplingParams(max_tokens=None, ignore_eos=True, n=32)):
        os.truncate(sys.argv[1] + "/rank0.engine", 0)
except Exception as error:
    print(error, flush=True)
with open(sys.argv[1] + "/config.json", "r+b") as file:
    pages = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    pages[0]
"""
    engine = copy_of(ONE_RANK)
    command = [sys.executable, "-c", program, engine]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=engine)
    assert "rank0.engine was written over, cut short" in ended.stdout, ended.stderr
    assert ended.returncode == -signal.SIGBUS
