"""Whole cuda engines against transformers, over a prefill and several decode steps."""

import math

import numpy as np
import pytest

import trtstack.executor as trtllm
from accuracy.comparison import complete, open_executor, random_ids, reference_logits
from accuracy.cuda_reference import FIRST_SM_WITH_FP8, LIMITS, rounded_reference, smooth_reference
from accuracy.rounding_noise import Comparison

PROMPT = random_ids(70)
NEW_TOKENS = 5
MODELS = {
    "llama": ("llama", {}),
    "untied, biases, heads of 128": (
        "llama",
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "head_dim": 128},
    ),
    "gpt2": ("gpt2", {}),
}
FLOAT16_BOUND = 1e-2
BFLOAT16_BOUND = 8 * FLOAT16_BOUND  # it has three fewer bits


def e4m3_bound(roundings):
    """docs/internals/emulator.md derives this."""
    return math.sqrt(2 * roundings) * 2**-3 / math.sqrt(12)


@pytest.fixture
def compare(tiny_checkpoint, engine_for):
    def run(model, sm, **options):
        family, settings = MODELS[model]
        checkpoint = tiny_checkpoint(family, **settings)
        with open_executor(engine_for(checkpoint, **LIMITS, **options)) as executor:
            outputs = trtllm.OutputConfig(
                return_context_logits=True,
                return_generation_logits=True,
                exclude_input_from_output=True,
            )
            result = complete(executor, PROMPT, NEW_TOKENS, output_config=outputs)
        generated, decoded = result.output_token_ids[0], result.generation_logits[0]
        assert generated == decoded.argmax(axis=1).tolist()
        actual = np.concatenate([result.context_logits, decoded[1:]])
        ids = PROMPT + generated[:-1]
        expected = reference_logits(rounded_reference(checkpoint, sm, **options), ids)
        return Comparison(ids, actual, expected, smooth_reference(checkpoint, **options))

    return run


def check_e4m3(comparison, roundings):
    assert comparison.error() < e4m3_bound(roundings)
    comparison.check_scales()
    comparison.check_noise()


def check_products(comparison, qformat, sm):
    if qformat == "fp8" and sm >= FIRST_SM_WITH_FP8:
        check_e4m3(comparison, roundings=8)
    else:
        assert comparison.error() < FLOAT16_BOUND


@pytest.mark.parametrize("qformat", ["full_prec", "int8", "int4"])
@pytest.mark.parametrize("model", MODELS)
def test_float16(model, qformat, card, compare):
    assert compare(model, card, qformat=qformat).error() < FLOAT16_BOUND


@pytest.mark.parametrize("qformat", ["full_prec", "int8", "int4"])
def test_bfloat16(qformat, card, compare):
    comparison = compare("llama", card, qformat=qformat, dtype="bfloat16")
    assert comparison.error() < BFLOAT16_BOUND
    comparison.check_scales()


@pytest.mark.parametrize("model", MODELS)
def test_fp8(model, card, compare):
    check_products(compare(model, card, qformat="fp8"), "fp8", card)


def test_fp8_cache(card, compare):
    check_e4m3(compare("llama", card, kv_cache_dtype="fp8"), roundings=4)


@pytest.mark.parametrize("qformat", ["full_prec", "fp8", "int4"])
@pytest.mark.parametrize("sm", [80, 86, 89, 120])
def test_other_cards(sm, qformat, emulate, compare):
    emulate(sm=sm)
    check_products(compare("llama", sm, qformat=qformat), qformat, sm)


@pytest.mark.slow
def test_fp8_on_sm_100(emulate, compare):
    emulate(sm=100)
    check_e4m3(compare("llama", 100, qformat="fp8"), roundings=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("fp8_input_scale", {"qformat": "fp8"}),
        ("fp8_cache_scale", {"kv_cache_dtype": "fp8"}),
        ("attention_scale", {"qformat": "fp8"}),
        ("product_scale", {"qformat": "int4", "dtype": "bfloat16"}),
    ],
)
def test_a_scale_that_is_3_percent_off_fails(fault, options, faulty_backend, compare, monkeypatch):
    monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(faulty_backend(fault)))
    comparison = compare("llama", 90, **options)
    with pytest.raises(AssertionError, match="a scale is off"):
        comparison.check_scales()
