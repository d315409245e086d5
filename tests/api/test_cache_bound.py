"""`trtstack cache`, and the bound on the engines that are built on first use."""

import json
import os
import shutil

import pytest

from trtstack import LLM
from trtstack.executor.runtime_options import RuntimeOptions
from trtstack.frontend.engines import open_engines
from trtstack.llm.cached_engines import stamp_of
from trtstack.llm.engine_cache import find_or_build_engine


@pytest.fixture
def cached(tiny_llama):
    """cached(n) -> the nth of some engines of one size."""
    return lambda n: find_or_build_engine(tiny_llama, target="cpu", max_seq_len=100 + n)


@pytest.fixture
def listed(trtstack):
    return lambda: json.loads(trtstack("cache", "list", "--json")[1])["engines"]


def size_of(engine):
    return sum(file.stat().st_size for file in engine.iterdir())


def test_a_build_removes_the_least_recently_used(cached, monkeypatch, capsys):
    first, second = cached(1), cached(2)
    monkeypatch.setenv("TRTSTACK_CACHE_SIZE", str(size_of(first) * 5 // 2))
    cached(1)
    third = cached(3)
    assert [path.exists() for path in (first, second, third)] == [True, False, True]
    assert f"removed {second.name}" in capsys.readouterr().err
    assert cached(2).exists() and not first.exists()


def test_pruning_keeps_what_a_user_wrote(cached, engine_cache, trtstack):
    edited, plain = cached(1), cached(2)
    (edited / "chat_template.jinja").write_text("mine")
    assert trtstack("cache", "prune", "--all")[0] == 0
    assert not edited.exists() and not plain.exists()
    assert [path.read_text() for path in engine_cache.glob("*/*.jinja")] == ["mine"]
    assert not list(engine_cache.glob("*/*.engine"))


def test_a_running_engine_and_the_newest_outlast_any_bound(
    cached, tiny_llama, listed, trtstack, monkeypatch
):
    monkeypatch.setenv("TRTSTACK_CACHE_SIZE", "0")
    with LLM(tiny_llama, target="cpu", num_threads=1) as llm:
        assert cached(1).exists()
        assert [engine["state"] for engine in listed()] == ["ready", "in use"]
        trtstack("cache", "prune", "--all")
        assert [engine["name"] for engine in listed()] == [llm.engine.path.name]
    trtstack("cache", "prune")
    assert listed() == []


def test_using_an_engine_by_its_path_counts(cached, listed):
    first, _ = cached(1), cached(2)
    LLM(first, num_threads=1).shutdown()
    assert listed()[0]["name"] == first.name


def test_the_models_of_one_server_do_not_prune_each_other(
    tiny_llama, tiny_gpt2, monkeypatch, capsys
):
    monkeypatch.setenv("TRTSTACK_CACHE_SIZE", "0")
    models, runtime = [str(tiny_llama), str(tiny_gpt2)], RuntimeOptions(threads=1)
    with open_engines(models, {"target": "cpu"}, runtime) as llms:
        assert [llm.engine.path.exists() for llm in llms] == [True, True]
    assert "removed" not in capsys.readouterr().err


def test_list_and_prune(cached, listed, trtstack, tiny_llama, engine_cache):
    assert trtstack("cache", "list")[1] == f"0.0 MB of 100.0 GB in {engine_cache}\n"
    old, stale, fresh = cached(1), cached(2), cached(3)
    mine = shutil.copytree(fresh, engine_cache / "mine-0123456789abcdef")
    os.utime(stamp_of(old), (0, 0))
    stamp_of(stale).write_text('{"builder": "another"}')
    found = {engine["name"]: engine for engine in listed()}
    assert [found.pop(path.name)["state"] for path in (old, stale)] == ["ready", "stale"]
    assert [(e["model"], e["bytes"]) for e in found.values()] == [(str(tiny_llama), size_of(fresh))]
    assert fresh.name in trtstack("cache", "list")[1]

    assert trtstack("cache", "prune", "--all", "--dry-run")[1].count(tiny_llama.name) == 3
    for flags, left in [((), 2), (("--unused-days", 7), 1), (("--max-size", "1kB"), 0)]:
        assert trtstack("cache", "prune", *flags)[0] == 0
        assert [engine["name"] for engine in listed()] == [fresh.name, old.name][:left]
    assert mine.exists()


def test_a_bad_bound_is_refused_before_the_build(cached, engine_cache, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CACHE_SIZE", "lots")
    with pytest.raises(ValueError, match="TRTSTACK_CACHE_SIZE: 'lots' is not a size"):
        cached(1)
    assert not engine_cache.exists()
