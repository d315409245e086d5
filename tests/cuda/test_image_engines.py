"""Vision towers on the cuda target."""

import pytest

from accuracy.cuda_reference import LIMITS
from support.marks import slow_but
from support.vision import MODELS, check_against_transformers, check_same_bits

BUILD = LIMITS | {"dtype": "float16", "max_num_tokens": 128, "max_seq_len": 512}


@pytest.mark.parametrize("name", slow_but(MODELS, "qwen3_vl", "gemma3"))
def test_logits(name, card, seeing_checkpoint, engine_for):
    checkpoint = seeing_checkpoint(name)
    engine = engine_for(checkpoint, **BUILD)
    ties = 2 * (name in ("gemma4", "qwen3_5_moe"))
    check_against_transformers(checkpoint, name, engine, 1e-2, ties=ties)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_same_bits(name, card, seeing_checkpoint, engine_for):
    check_same_bits(engine_for(seeing_checkpoint(name), **BUILD))


@pytest.mark.slow
def test_two_ranks(ranks, seeing_checkpoint, engine_for):
    checkpoint = seeing_checkpoint("qwen3_vl")
    engine = engine_for(checkpoint, **BUILD, tp_size=2)
    check_against_transformers(checkpoint, "qwen3_vl", engine, 1e-2)
