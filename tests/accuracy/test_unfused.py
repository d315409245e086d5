"""Fusion is an optimization: without any pass, or all of them, a model is still transformers'."""

import numpy as np
import pytest

from accuracy.comparison import engine_logits, random_ids, reference_logits, row_errors
from accuracy.test_families import TOLERANCE, reference_of, worst_difference
from api.invariance import CHECKS, Workload
from importers import reference as imported
from support import unfused
from support.calibration import calibrated
from support.checkpoints import TINY_CONFIGS
from support.plans import operations_of, read_plan
from trtstack.quality.reference import open_reference
from trtstack_builder import BuildError, BuildOptions, build_engine, passes
from trtstack_builder.pipeline.build import Tuning
from trtstack_builder.quantize.calibration import Calibration

IDS = random_ids(100)
# For each pass, a family that it changes.
CHANGED = {
    "fuse_embeddings": "gpt2",
    "fold_norm_scales": "cohere2",
    "fuse_biases": "gpt2",
    "fuse_query_scales": "ministral3",
    "fold_interleaving": "cohere2",
    "fuse_rotations": "qwen3",
    "fuse_head_norms": "qwen3",
    "fuse_qkv": "gpt2",
    "unstack": "phi3",
    "fuse_activations": "gemma2",
    "fuse_gates": "llama",
    "fuse_soft_caps": "gemma2",
    "fuse_experts": "glm4_moe",
    "fuse_residuals": "llama",
    "hoist_row_selection": "olmo3",
}


@pytest.fixture
def build(tmp_path):
    return lambda source, tuning=None, **options: (
        build_engine(source, tmp_path / "engine", BuildOptions(**options), None, tuning).path
    )


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("fusion", passes.FUSIONS, ids=lambda fusion: fusion.__name__)
def test_without_one_pass(fusion, ranks, tiny_checkpoint, engine_for, build, monkeypatch):
    checkpoint = tiny_checkpoint(CHANGED[fusion.__name__])
    fused = read_plan(engine_for(checkpoint, tp_size=ranks))
    unfused.turn_off(monkeypatch, [fusion])
    engine = build(checkpoint, tp_size=ranks)
    assert read_plan(engine)["operations"] != fused["operations"]
    assert worst_difference(checkpoint, engine, steps=4) < TOLERANCE


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", sorted({*TINY_CONFIGS, *unfused.FAMILIES}))
def test_without_any_pass(family, ranks, tiny_checkpoint, build, monkeypatch):
    unfused.turn_off(monkeypatch)
    engine = build(checkpoint := tiny_checkpoint(family), tp_size=ranks)
    assert operations_of(read_plan(engine), "elementwise")
    assert worst_difference(checkpoint, engine, steps=4) < TOLERANCE


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", ["bitnet", "phi"])
def test_a_family_that_no_pass_foresaw(family, ranks, tiny_checkpoint, build, monkeypatch):
    unfused.turn_off(monkeypatch, [])
    engine = build(checkpoint := tiny_checkpoint(family), tp_size=ranks)
    assert worst_difference(checkpoint, engine, steps=4) < TOLERANCE


@pytest.mark.parametrize("family", unfused.FAMILIES)
def test_evals_reference(family, tiny_checkpoint, tmp_path, monkeypatch):
    unfused.turn_off(monkeypatch)
    standard = open_reference(source := tiny_checkpoint(family), None, 1024, tmp_path, print)
    [logits] = standard.scored_logits([IDS])
    assert row_errors(logits, reference_logits(reference_of(source), IDS[:-1])[50:]).max() < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "bitnet"])
def test_calibration(family, tiny_checkpoint, build, tmp_path, monkeypatch):
    unfused.turn_off(monkeypatch)
    source = tiny_checkpoint(family)
    found = calibrated(source, tmp_path, BuildOptions(qformat="int4_awq"), [IDS, IDS[::-1]])
    unrounded = build(source, Tuning(Calibration(found.channel_scales)))
    assert worst_difference(source, unrounded, steps=4) < TOLERANCE
    logits = engine_logits(build(source, Tuning(found), qformat="int4_awq"), IDS)
    assert np.median(row_errors(logits, reference_logits(reference_of(source), IDS))) < 0.5


def test_ranks_still_undo_act_order(build, monkeypatch):
    unfused.turn_off(monkeypatch)
    name = "gptqmodel_act_order"
    logits = engine_logits(build(imported.FIXTURES / name, tp_size=2), imported.ids_of(name))
    assert imported.relative_error(logits, imported.expected(name)["logits"]) < 0.03


def test_an_8_bit_cache_is_refused_where_its_range_is_unknown(tiny_llama, build, monkeypatch):
    unfused.turn_off(monkeypatch)
    with pytest.raises(BuildError, match="8-bit KV cache needs the size of rotary_"):
        build(tiny_llama, kv_cache_dtype="fp8")


@pytest.mark.parametrize("check", CHECKS)
def test_same_bits(check, tiny_checkpoint, build, monkeypatch):
    unfused.turn_off(monkeypatch)
    engine = build(tiny_checkpoint("ministral3", hidden_size=72, intermediate_size=301))
    check(Workload(engine))
