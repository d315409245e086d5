"""8-bit KV caches on the cpu target, against transformers with K and V rounded the same way."""

import numpy as np
import pytest
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from accuracy.comparison import (
    engine_logits,
    load_reference,
    random_ids,
    reference_logits,
    row_errors,
)
from accuracy.cuda_reference import to_e4m3
from accuracy.wide_ranges import FAULTS, with_fault
from api.executor_helpers import complete, open_executor
from api.invariance import CHECKS, Workload
from support.calibration import calibrated
from support.checkpoints import edit_tensors
from support.plans import operations_of, read_plan
from trtstack_builder import BuildOptions, build_engine
from trtstack_builder.pipeline.build import Tuning

IDS = random_ids(300)


def to_int8_heads(x):
    step = (x.abs().amax(dim=-1, keepdim=True) / 127).bfloat16().float()
    return (x / step).round() * step


def attend_with(rounding):
    def attend(module, query, key, value, *arguments, **keywords):
        key, value = rounding(key), rounding(value)
        return sdpa_attention_forward(module, query, key, value, *arguments, **keywords)

    return attend


AttentionInterface.register("fp8_rounded", attend_with(to_e4m3))
AttentionInterface.register("int8_rounded", attend_with(to_int8_heads))


@pytest.mark.parametrize("cache", ["fp8", "int8"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_engine_matches_the_rounded_model(family, cache, tiny_checkpoint, engine_for):
    reference = load_reference(tiny_checkpoint(family))
    exact = reference_logits(reference, IDS)
    reference.set_attn_implementation(f"{cache}_rounded")
    rounded = reference_logits(reference, IDS)
    actual = engine_logits(engine_for(tiny_checkpoint(family), kv_cache_dtype=cache), IDS)
    # A value on the edge between two codes may round either way, but few lie there.
    assert np.median(row_errors(actual, rounded)) < np.median(row_errors(exact, rounded)) / 4


def error_of(engine, checkpoint):
    expected = reference_logits(load_reference(checkpoint), IDS[:100])
    return np.linalg.norm(engine_logits(engine, IDS[:100]) - expected) / np.linalg.norm(expected)


def bytes_by_layer(engine):
    plan = read_plan(engine)
    groups = [plan["kv_groups"][op["kv_group"]] for op in operations_of(plan, "attention")]
    return [2 if group["dtype"].endswith("16") else 1 for group in groups]


@pytest.mark.parametrize("cache", ["fp8", "int8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wide_range_costs_no_accuracy(fault, cache, tiny_checkpoint, engine_for, tmp_path):
    family, _, too_wide_for = FAULTS[fault]
    checkpoint = with_fault(fault, tiny_checkpoint, tmp_path)
    built = build_engine(checkpoint, tmp_path / "engine", BuildOptions(kv_cache_dtype=cache))
    usual = tiny_checkpoint(family)
    usual_error = error_of(engine_for(usual, kv_cache_dtype=cache), usual)
    assert error_of(built.path, checkpoint) < 1.5 * usual_error
    assert bytes_by_layer(built.path) == [2 if cache in too_wide_for else 1, 1]
    assert any("16-bit KV cache" in notice for notice in built.notices) == (cache in too_wide_for)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_two_types_of_cache_on_two_ranks_change_no_bit(check, mixed_workload):
    check(mixed_workload)


@pytest.fixture(scope="module")
def mixed_workload(tiny_checkpoint, engine_for, tmp_path_factory):
    checkpoint = with_fault("key bias", tiny_checkpoint, tmp_path_factory.mktemp("mixed"))
    engine = engine_for(checkpoint, kv_cache_dtype="fp8", tp_size=2)
    assert bytes_by_layer(engine) == [2, 1] and error_of(engine, checkpoint) < 0.1
    return Workload(engine, prompt_lengths=(1, 30, 61), max_tokens=6)


def test_calibration_finds_what_the_weights_hide(tiny_checkpoint, copy_of, engine_for, tmp_path):
    """All embeddings share a direction that the keys read, which acts as a bias."""

    def change(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 10
        for part in "qk":
            tensors[f"model.layers.0.self_attn.{part}_proj.weight"][:, 0] *= 8

    edit_tensors(checkpoint := copy_of(tiny_checkpoint("qwen2")), change)
    options = BuildOptions(kv_cache_dtype="fp8")
    tuning = Tuning(calibrated(checkpoint, tmp_path, options, [IDS[:64], IDS[64:128]]))
    engine = build_engine(checkpoint, tmp_path / "engine", options, None, tuning).path
    estimated = engine_for(checkpoint, kv_cache_dtype="fp8")
    assert (bytes_by_layer(estimated)[0], bytes_by_layer(engine)[0]) == (1, 2)
    assert error_of(engine, checkpoint) < error_of(estimated, checkpoint) / 4


def test_the_same_memory_holds_about_twice_the_tokens(tiny_llama, engine_for):
    def blocks(cache):
        engine = engine_for(tiny_llama, dtype="float16", kv_cache_dtype=cache)
        with open_executor(engine) as executor:
            complete(executor, [1], 1)
            return executor.get_latest_iteration_stats()[-1].kv_cache_stats.max_num_blocks

    # The default pool follows the machine's free memory where that is low, so it may drift.
    assert blocks("fp8") / blocks("auto") == pytest.approx(2, rel=0.05)
    assert blocks("int8") / blocks("auto") == pytest.approx(128 / 66, rel=0.05)
