"""Whole cuda engines against transformers, over a prefill and several decode steps."""

import math

import numpy as np
import pytest

import trtstack.executor as trtllm
from accuracy.comparison import complete, open_executor, random_ids, reference_logits
from accuracy.cuda_reference import FIRST_SM_WITH_FP8, LIMITS, rounded_reference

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
    """docs/emulator.md derives this."""
    return math.sqrt(2 * roundings) * 2**-3 / math.sqrt(12)


@pytest.fixture
def error_of(tiny_checkpoint, engine_for):
    def measure(model, sm, **options):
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
        reference = rounded_reference(checkpoint, sm, **options)
        expected = reference_logits(reference, PROMPT + generated[:-1])
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    return measure


@pytest.mark.parametrize("qformat", ["full_prec", "int8", "int4"])
@pytest.mark.parametrize("model", MODELS)
def test_float16(model, qformat, card, error_of):
    assert error_of(model, card, qformat=qformat) < FLOAT16_BOUND


@pytest.mark.parametrize("qformat", ["full_prec", "int8", "int4"])
def test_bfloat16(qformat, card, error_of):
    assert error_of("llama", card, qformat=qformat, dtype="bfloat16") < BFLOAT16_BOUND


@pytest.mark.parametrize("model", MODELS)
def test_fp8(model, card, error_of):
    bound = e4m3_bound(roundings=8) if card >= FIRST_SM_WITH_FP8 else FLOAT16_BOUND
    assert error_of(model, card, qformat="fp8") < bound


def test_fp8_cache(card, error_of):
    assert error_of("llama", card, kv_cache_dtype="fp8") < e4m3_bound(roundings=4)


@pytest.mark.parametrize("qformat", ["full_prec", "fp8", "int4"])
@pytest.mark.parametrize("sm", [80, 86, 89, 120])
def test_other_cards(sm, qformat, emulate, error_of):
    emulate(sm=sm)
    in_fp8 = qformat == "fp8" and sm >= FIRST_SM_WITH_FP8
    bound = e4m3_bound(roundings=8) if in_fp8 else FLOAT16_BOUND
    assert error_of("llama", sm, qformat=qformat) < bound
