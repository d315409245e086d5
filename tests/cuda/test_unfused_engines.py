"""Graphs that no pass has fused, on the cuda target."""

import pytest

from accuracy.comparison import (
    load_reference,
    prefill_and_decode_logits,
    random_ids,
    reference_logits,
)
from accuracy.cuda_reference import LIMITS
from api.invariance import Workload, check_batched
from support import unfused
from tensorrt_target.reference import FLOAT16_BOUND, error_of_logits
from trtstack_builder import BuildOptions, build_engine

PROMPT = random_ids(70)
# As docs/internals/emulator.md derives it: 12 products, each with its weights and inputs rounded.
FP8_BOUND = 24**0.5 * 2**-3 / 12**0.5


@pytest.fixture
def build(tmp_path, monkeypatch):
    unfused.turn_off(monkeypatch)
    return lambda source, **options: (
        build_engine(source, tmp_path / "engine", BuildOptions(**LIMITS, **options)).path
    )


def error_of(checkpoint, engine):
    actual, ids = prefill_and_decode_logits(engine, PROMPT, 2)
    return error_of_logits(checkpoint, actual, reference_logits(load_reference(checkpoint), ids))


@pytest.mark.parametrize("family", unfused.FAMILIES)
def test_one_rank(family, card, tiny_checkpoint, build):
    checkpoint = tiny_checkpoint(family)
    assert error_of(checkpoint, build(checkpoint, dtype="float16")) < FLOAT16_BOUND


@pytest.mark.parametrize("family", ["olmo3", "phi", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_several_ranks(family, ranks, tiny_checkpoint, build):
    checkpoint = tiny_checkpoint(family)
    engine = build(checkpoint, tp_size=2 if family == "gpt2" else ranks)
    assert error_of(checkpoint, engine) < FLOAT16_BOUND


@pytest.mark.slow
@pytest.mark.parametrize("family", ["cohere2", "olmo3"])
def test_what_a_family_leaves_unfused(family, ranks, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint(family)
    assert error_of(checkpoint, engine_for(checkpoint, **LIMITS, tp_size=ranks)) < FLOAT16_BOUND
    # Here a norm hands over FP8 only where it has one reader.
    in_fp8 = engine_for(checkpoint, **LIMITS, qformat="fp8")
    assert error_of(checkpoint, in_fp8) < FP8_BOUND


def test_same_bits(card, tiny_checkpoint, build):
    engine = build(tiny_checkpoint("ministral3", hidden_size=32, intermediate_size=32))
    check_batched(Workload(engine, prompt_lengths=(1, 30, 41), max_tokens=4))
