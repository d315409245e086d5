"""A large file is hashed once, and Python and C++ share the record of it."""

import json
import os
import time

import pytest

from robustness.stored import flip_a_bit
from support.checkpoints import TINY_CONFIGS
from trtstack.engine import Engine, EngineError
from trtstack.engine.hashes import verify_hashes
from trtstack.executor import Executor, ExecutorConfig
from trtstack_builder import BuildOptions, build_engine


def open_in_cpp(engine):
    Executor(engine, executor_config=ExecutorConfig(num_threads=1)).shutdown()


def verify_in_python(engine):
    verify_hashes(Engine.open(engine))


either = pytest.mark.parametrize("check", [open_in_cpp, verify_in_python])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def engine(cache, tmp_path):
    """Just large enough to be remembered."""
    config = TINY_CONFIGS["llama"] | {"architectures": ["LlamaForCausalLM"]}
    config["vocab_size"] = (4 << 20) // config["hidden_size"]
    (tmp_path / "model.json").write_text(json.dumps(config))
    options = BuildOptions(random_weights=True, dtype="float32")
    return build_engine(tmp_path / "model.json", tmp_path / "engine", options).path


def vouch_for_damage(engine, cache):
    """As if a disk had lost a bit since the file was verified: only hashing it could tell."""
    [record] = (cache / "hashes").glob(f"*-{(engine / 'rank0.engine').stat().st_ino}")
    flip_a_bit(engine / "rank0.engine")
    *rest, _, digest = record.read_text().split()
    record.write_text(" ".join([*rest, str((engine / "rank0.engine").stat().st_ctime_ns), digest]))
    time.sleep(0.06)


@either
def test_a_write_that_keeps_size_and_time_is_found(engine, check):
    check(engine)
    flip_a_bit(engine / "rank0.engine")
    with pytest.raises((EngineError, RuntimeError), match=r"rank0\.engine.* hash"):
        check(engine)


@either
def test_what_the_builder_recorded_is_not_read_again_but_by_verify(engine, cache, check, trtstack):
    vouch_for_damage(engine, cache)
    check(engine)
    assert trtstack("inspect", engine, "--verify")[0] == 1
    with pytest.raises((EngineError, RuntimeError), match="hash"):
        check(engine)


@either
def test_a_first_opening_writes_the_same_record(engine, cache, check):
    [record] = (cache / "hashes").glob(f"*-{(engine / 'rank0.engine').stat().st_ino}")
    by_builder = record.read_text()
    record.write_text(by_builder[:-1])  # a damaged record costs no more than time
    check(engine)
    assert record.read_text() == by_builder and record.stat().st_mode & 0o777 == 0o600


@either
@pytest.mark.parametrize("folder", ["", "hashes"])
@pytest.mark.parametrize("flaw", ["mode", "owner"])
def test_a_cache_that_others_can_write_is_not_believed(engine, cache, check, folder, flaw):
    vouch_for_damage(engine, cache)
    if flaw == "mode":
        (cache / folder).chmod(0o1777)
    elif os.geteuid() == 0:
        os.chown(cache / folder, 4242, -1)
    else:
        pytest.skip("only root can give a folder away")
    with pytest.raises((EngineError, RuntimeError), match="hash"):
        check(engine)


@either
def test_with_no_cache_every_opening_checks(engine, check, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CACHE", str(engine / "config.json" / "no folder"))
    check(engine)
    flip_a_bit(engine / "rank0.engine")
    with pytest.raises((EngineError, RuntimeError), match="hash"):
        check(engine)
