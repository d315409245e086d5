import itertools
import re
import shutil

import pytest

from support.checkpoints import edit_tensors
from trtstack.engine import Engine
from trtstack.llm.engine_cache import find_or_build_engine
from trtstack.quality import QualityOptions, build_engine, checks, evaluate
from trtstack.quality.budget import Search, Upgrade
from trtstack_builder import BuildError, BuildOptions

INT4 = BuildOptions(qformat="int4")


def elements(engine):
    return {name: w["element"] for name, w in Engine.open(engine).read_plan()["weights"].items()}


def size_of(engine):
    return sum(path.stat().st_size for path in engine.iterdir())


@pytest.mark.parametrize("budget", [5, 20, 60, 100])
def test_the_search_nears_an_exhaustive_one_where_errors_add_up(budget):
    layers, kinds = {0: 1, 1: 9, 2: 2, 3: 4}, {"a": (1, 30), "b": (5, 10), "c": (2, 20)}
    kl = {f"h.{n}.{k}": x * cost for n, x in layers.items() for k, (cost, _) in kinds.items()}
    extra = {name: kinds[name[-1]][1] for name in kl}

    def trial(formats):
        return 0.5 + sum(kl[name] for name in kl if formats[name] == "low")

    def size(formats):
        return sum(extra[name] for name in kl if formats[name] == "high")

    search = Search([Upgrade("low", "high", list(kl), extra)], trial, trial, lambda *_: None)
    found = search.smallest_within(budget)
    mixes = [dict(zip(kl, m, strict=True)) for m in itertools.product(("low", "high"), repeat=12)]
    assert trial(found) <= budget
    assert size(found) <= min(size(mix) for mix in mixes if trial(mix) <= budget) + 20
    spent = search.best_within(2 * budget)
    assert search.added_bytes(spent) == size(spent) <= 2 * budget
    assert trial(spent) <= 1.1 * min(trial(mix) for mix in mixes if size(mix) <= 2 * budget)


@pytest.fixture
def lopsided(model, copy_of):
    def mute_layer_1(tensors):
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.1.{name}.weight"] /= 100

    edit_tensors(folder := copy_of(model), mute_layer_1)
    return folder


def test_only_the_sensitive_layer_is_raised(lopsided, engine_for, text_file, tmp_path):
    text = text_file(0)
    budget = evaluate(engine_for(lopsided, qformat="int4"), text).mean_kl / 3
    quality = QualityOptions(max_kl=budget, eval_text=text)
    result = build_engine(lopsided, tmp_path / "engine", INT4, quality)
    raised = [name for name, kind in elements(result.path).items() if kind != "int4"]
    assert 2 <= len(raised) <= 5 and not any("layers.1" in name for name in raised)
    assert f"keeps {len(raised) - 1} matrices in int8" in result.notices[-1]
    stored = Engine.open(result.path).config["evaluation"]["mean_kl"]
    # The text that was searched on is skipped, by the build and by a later evaluation alike.
    assert stored == evaluate(result.path, text).mean_kl <= budget


def test_a_loose_budget_raises_nothing_and_a_hopeless_one_changes_nothing(
    model, engine_for, tmp_path
):
    engine = build_engine(model, tmp_path / "engine", INT4, QualityOptions(max_kl=9)).path
    assert elements(engine) == elements(engine_for(model, qformat="int4"))
    before = Engine.open(engine).config
    with pytest.raises(
        BuildError, match=r"no engine meets --max-kl 1e-12: the best has a KL of \d"
    ):
        build_engine(model, engine, INT4, QualityOptions(max_kl=1e-12))
    assert Engine.open(engine).config == before and list(tmp_path.iterdir()) == [engine]


@pytest.mark.slow
def test_a_budget_below_int8_keeps_some_matrices_unquantized(model, engine_for, tmp_path):
    budget = evaluate(engine_for(model, qformat="int8")).mean_kl / 2
    engine = build_engine(model, tmp_path / "engine", INT4, QualityOptions(max_kl=budget)).path
    assert set(elements(engine).values()) == {"int8", "float32"}
    assert evaluate(engine).mean_kl <= budget


def test_bytes_are_spent_on_the_sensitive_layer(lopsided, engine_for, trtstack, tmp_path):
    plain, engine = engine_for(lopsided, qformat="int4"), tmp_path / "engine"
    budget = (size_of(plain) + 75_000) // 1000  # a layer takes 61 kB more in int8
    flags = f"--target cpu --qformat int4 --max-size {budget}kB".split()
    status, _, err = trtstack("build", lopsided, "-o", engine, *flags)
    assert status == 0 and "--max-size keeps 4 matrices in int8" in err
    assert not any("layers.1" in name for name, kind in elements(engine).items() if kind != "int4")
    assert size_of(engine) <= 1000 * budget
    assert evaluate(engine).mean_kl < evaluate(plain).mean_kl / 10


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_too_few_bytes_are_refused_with_a_size_that_will_do(tp_size, tiny_llama, tmp_path):
    weights, engine = shutil.ignore_patterns("*.safetensors"), tmp_path / "engine"
    weightless = shutil.copytree(tiny_llama, tmp_path / "model", ignore=weights)
    options = BuildOptions(qformat="int4", tp_size=tp_size)
    with pytest.raises(BuildError, match=r"no engine meets --max-size 0\.001MB") as refusal:
        build_engine(weightless, engine, options, QualityOptions(max_size=1000))
    named = re.search(r"the smallest has (\S+MB)", str(refusal.value))[1]
    smallest = size_of(build_engine(tiny_llama, engine, options).path)
    assert 0 <= QualityOptions(max_size=named).max_size - smallest < 30_000

    # To the byte, which only the finished engine shows.
    build_engine(tiny_llama, engine, options, QualityOptions(max_size=smallest))
    with pytest.raises(BuildError, match="the smallest has"):
        build_engine(tiny_llama, engine, options, QualityOptions(max_size=smallest - 1))
    assert size_of(engine) == smallest


@pytest.mark.slow
def test_an_engine_that_comes_out_too_large_is_mixed_again(model, tmp_path, monkeypatch):
    budget = size_of(build_engine(model, tmp_path / "engine", INT4).path) + 50_000
    monkeypatch.setattr(checks, "record_bytes", lambda _: -40_000)
    engine = build_engine(model, tmp_path / "engine", INT4, QualityOptions(max_size=budget)).path
    assert budget - 30_000 < size_of(engine) <= budget


@pytest.mark.slow
@pytest.mark.parametrize("qformat", ["int4_awq", "lut4"])
def test_more_bytes_buy_a_calibrated_engine_less_kl(qformat, model, tmp_path):
    def build(**budget):
        quality = QualityOptions(calib_size=8, evaluate=True, **budget)
        engine = build_engine(model, tmp_path / "e", BuildOptions(qformat=qformat), quality).path
        return size_of(engine), Engine.open(engine).config["evaluation"]["mean_kl"]

    least, kl = build()
    assert build(max_kl=1.01 * kl) == (least, kl)
    assert build(max_kl=kl / 2)[1] <= kl / 2
    for spare in (60_000, 120_000, 500_000):
        size, lower = build(max_size=least + spare)
        assert least + spare / 2 < size <= least + spare and lower < 0.9 * kl
        kl = lower


def test_the_cache_keeps_an_engine_for_each_size(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))
    unlimited, roomy, again = (
        find_or_build_engine(model, target="cpu", qformat="int4", max_size=size)
        for size in (None, "10MB", 10_000_000)
    )
    assert roomy == again != unlimited
    assert set(elements(roomy).values()) == {"float32"}
