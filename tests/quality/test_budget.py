import itertools

import pytest

from support.checkpoints import edit_tensors
from trtstack.engine import Engine
from trtstack.quality import QualityOptions, build_engine, evaluate
from trtstack.quality.budget import Search, Upgrade
from trtstack_builder import BuildError, BuildOptions

INT4 = BuildOptions(qformat="int4")


def elements(engine):
    return {name: w["element"] for name, w in Engine.open(engine).read_plan()["weights"].items()}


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
    mixes = (dict(zip(kl, m, strict=True)) for m in itertools.product(("low", "high"), repeat=12))
    assert trial(found) <= budget
    assert size(found) <= min(size(mix) for mix in mixes if trial(mix) <= budget) + 20


def test_only_the_sensitive_layer_is_raised(model, copy_of, engine_for, text_file, tmp_path):
    def mute_layer_1(tensors):
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.1.{name}.weight"] /= 100

    edit_tensors(lopsided := copy_of(model), mute_layer_1)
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


def test_a_budget_below_int8_keeps_some_matrices_unquantized(model, engine_for, tmp_path):
    budget = evaluate(engine_for(model, qformat="int8")).mean_kl / 2
    engine = build_engine(model, tmp_path / "engine", INT4, QualityOptions(max_kl=budget)).path
    assert set(elements(engine).values()) == {"int8", "float32"}
    assert evaluate(engine).mean_kl <= budget
