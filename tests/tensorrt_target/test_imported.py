"""Quantized checkpoints: TensorRT-RTX compiles each, and its graph is evaluated."""

import pytest

from importers.reference import (
    FIXTURES,
    NAMES,
    expected,
    gpu_bound,
    ids_of,
    relative_error,
    rounded_logits,
)
from tensorrt_target.evaluator import Session

SMOOTHQUANT = "modelopt_int8_sq"
INT8_TENSOR_BOUND = 0.05  # float16 tips inputs to the next int8 code, in eight products in a row
# With SMOOTHQUANT, one for each way in which a weight is lowered.
QUICK = ("modelopt_fp8", "modelopt_int4_awq", "gptqmodel_act_order")
SLOW = [pytest.param(n, marks=pytest.mark.slow) for n in NAMES if n not in (*QUICK, SMOOTHQUANT)]


def logits_of(name, build_tiny, **options):
    ids = ids_of(name)
    engine = build_tiny(FIXTURES / name, dtype="float16", **options)
    return Session(engine).logits([ids], range(len(ids)))


@pytest.mark.parametrize("name", [*QUICK, *SLOW])
def test_logits_are_the_producers(name, build_tiny):
    error = relative_error(logits_of(name, build_tiny), expected(name)["logits"])
    assert error < gpu_bound(name, in_fp8=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_two_ranks_logits_are_the_producers(name, build_tiny):
    error = relative_error(logits_of(name, build_tiny, tp_size=2), expected(name)["logits"])
    assert error < gpu_bound(name, in_fp8=True)


def test_smoothquant_rounds_inputs_with_the_checkpoints_scales(build_tiny):
    """Those scales clip some inputs, so the producer's float inputs are not the reference here."""
    wanted = rounded_logits(SMOOTHQUANT, FIXTURES / SMOOTHQUANT, activations=True, cache=False)
    rounding = relative_error(wanted, expected(SMOOTHQUANT)["logits"])
    error = relative_error(logits_of(SMOOTHQUANT, build_tiny), wanted)
    assert error < INT8_TENSOR_BOUND < rounding
