"""Several ranks give the logits of one, whatever the format and however the heads fall."""

import pytest

from accuracy.comparison import engine_logits, load_reference, random_ids, reference_logits
from importers.reference import FIXTURES, NAMES, expected, ids_of, relative_error
from support.calibration import calibrated
from support.checkpoints import SMOLLM2
from trtstack_builder import BuildOptions, build_engine
from trtstack_builder.pipeline.build import Tuning

IDS = random_ids(50)
SUMMATION_BOUND = 1e-5
# Summing in another order tips an occasional activation to the next int8 code or 16-bit key.
ROUNDING_BOUND = 0.01
INT8_INPUT_BOUND = 0.03  # against a model whose activations are not rounded


def error_against_one_rank(engine_for, model, tp_size, ids=IDS, **options):
    one, several = (engine_for(model, tp_size=size, **options) for size in (1, tp_size))
    return relative_error(engine_logits(several, ids), engine_logits(one, ids))


@pytest.mark.parametrize(
    ("family", "config", "tp_size"),
    [
        ("llama", {}, 2),
        ("llama", {}, 3),  # two ranks share a KV head, and the third has the other
        ("llama", {}, 4),
        ("llama", {"num_key_value_heads": 1}, 2),
        ("llama", {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}, 2),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}, 3),
        ("gpt2", {}, 2),  # its position table and its biases must count once
        ("qwen3_moe", {}, 4),  # six experts
    ],
    ids=str,
)
def test_float32_logits_match_transformers(family, config, tp_size, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint(family, **config)
    logits = engine_logits(engine_for(checkpoint, tp_size=tp_size), IDS)
    wanted = reference_logits(load_reference(checkpoint), IDS)
    assert relative_error(logits, wanted) < SUMMATION_BOUND


@pytest.mark.parametrize("tp_size", [2, 3])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"qformat": "fp8"}),
        ("llama", {"qformat": "int8"}),
        ("llama", {"qformat": "int4"}),
        ("llama", {"qformat": "int4", "kv_cache_dtype": "int8"}),
        ("mixtral", {"qformat": "int4"}),
    ],
    ids=str,
)
def test_quantized_logits_are_one_ranks(family, options, tp_size, tiny_checkpoint, engine_for):
    error = error_against_one_rank(engine_for, tiny_checkpoint(family), tp_size, **options)
    assert error < ROUNDING_BOUND


def test_a_cut_inside_a_group_keeps_the_weights(tiny_checkpoint, engine_for):
    """Three ranks have 64, 64 and 128 of the output projection's columns."""
    checkpoint = tiny_checkpoint("llama", intermediate_size=256)
    error = error_against_one_rank(engine_for, checkpoint, 3, qformat="int4", awq_block_size=128)
    assert error < ROUNDING_BOUND


@pytest.mark.parametrize("name", NAMES)
def test_a_quantized_checkpoints_logits_are_its_producers(name, engine_for):
    """They have one KV head. The bounds are those that one rank is held to."""
    logits = engine_logits(engine_for(FIXTURES / name, dtype="float32", tp_size=2), ids_of(name))
    bound = SUMMATION_BOUND if "fp8" in name else INT8_INPUT_BOUND
    assert relative_error(logits, expected(name)["logits"]) < bound


@pytest.mark.parametrize("qformat", ["int4_awq", "int8_sq"])
def test_calibrated_logits_are_one_ranks(qformat, tiny_llama, engine_for, tmp_path):
    tuning = Tuning(calibrated(tiny_llama, tmp_path, BuildOptions(qformat=qformat), [IDS]))

    def logits_on(tp_size):
        options = BuildOptions(qformat=qformat, tp_size=tp_size)
        built = build_engine(tiny_llama, tmp_path / str(tp_size), options, tuning=tuning)
        return engine_logits(built.path, IDS)

    one = logits_on(1)
    uncalibrated = engine_logits(engine_for(tiny_llama, qformat=qformat[:4]), IDS)
    assert relative_error(logits_on(3), one) < ROUNDING_BOUND < relative_error(uncalibrated, one)


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [2, 3])
def test_smollm2_runs_on_ranks_that_its_heads_do_not_divide_among(tp_size, engine_for):
    ids = random_ids(24, 49152)
    assert error_against_one_rank(engine_for, SMOLLM2, tp_size, ids, dtype="float32") < 1e-4
