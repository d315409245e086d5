"""Each variant of each family in float32, against transformers."""

import numpy as np
import pytest

from accuracy.comparison import (
    engine_logits,
    load_reference,
    random_ids,
    reference_logits,
    row_errors,
)
from support.checkpoints import edit_json

IDS = random_ids(150)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "grouped queries": ("llama", {}),
    "one KV head": ("llama", {"num_key_value_heads": 1}),
    "no grouping": ("llama", {"num_key_value_heads": 4}),
    "untied head": ("llama", {"tie_word_embeddings": False}),
    "explicit head_dim": ("llama", {"hidden_size": 64, "head_dim": 32}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "gelu gate": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "large epsilon": ("llama", {"rms_norm_eps": 0.01}),
    "one layer": ("llama", {"num_hidden_layers": 1}),
    "sharded": ("llama", {"max_shard_size": "1MB"}),
    "stored as float16": ("llama", {"dtype": "float16"}),
    "stored as bfloat16": ("llama", {"dtype": "bfloat16"}),
    "awkward widths": ("llama", {"hidden_size": 72, "intermediate_size": 101, "vocab_size": 307}),
    "gpt2": ("gpt2", {}),
    "gpt2 untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu"}),
    "gpt2 awkward": ("gpt2", {"n_embd": 45, "n_head": 3, "n_inner": 70}),
    "gpt2 relu": ("gpt2", {"activation_function": "relu", "reorder_and_upcast_attn": True}),
}


def worst_error(checkpoint, engine):
    expected = reference_logits(load_reference(checkpoint), IDS)
    return row_errors(engine_logits(engine, IDS), expected).max()


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(variant, tiny_checkpoint, engine_for):
    family, settings = VARIANTS[variant]
    checkpoint = tiny_checkpoint(family, **settings)
    assert worst_error(checkpoint, engine_for(checkpoint, dtype="float32")) < 1e-4


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 500.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500.0, "rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    ],
    ids=["old theta", "new theta", "linear", "old llama3", "new llama3"],
)
def test_rope(fields, tiny_llama, copy_of, engine_for):
    checkpoint = copy_of(tiny_llama)
    edit_json(checkpoint / "config.json", remove=["rope_parameters"])
    edit_json(checkpoint / "config.json", **fields)
    assert worst_error(checkpoint, engine_for(checkpoint)) < 1e-4
    assert worst_error(checkpoint, engine_for(tiny_llama)) > 0.1  # the default RoPE would show


@pytest.mark.parametrize(("dtype", "rounding"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_a_16_bit_engine_differs_only_by_its_cache(dtype, rounding, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint("llama", dtype=dtype)
    assert worst_error(checkpoint, engine_for(checkpoint)) < 8 * rounding


@pytest.mark.parametrize("qformat", ["full_prec", "fp8", "int4"])
def test_random_weights_stay_lively_through_32_layers(qformat, tiny_llama, copy_of, engine_for):
    edit_json((checkpoint := copy_of(tiny_llama)) / "config.json", num_hidden_layers=32)
    engine = engine_for(checkpoint, random_weights=True, qformat=qformat, dtype="float16")
    spreads = engine_logits(engine, IDS[:20]).std(axis=1)
    assert np.all((spreads > 0.3) & (spreads < 3))
