"""Vision towers on the cuda target."""

import json

import pytest

from accuracy.cuda_reference import LIMITS
from support.checkpoints import edit_json
from support.marks import slow_but
from support.vision import MODELS, check_against_transformers, check_same_bits

BUILD = LIMITS | {"dtype": "float16", "max_num_tokens": 128, "max_seq_len": 512}


@pytest.mark.parametrize("name", slow_but(MODELS, "qwen3_vl", "gemma3"))
def test_logits(name, card, seeing_checkpoint, copy_of, engine_for):
    checkpoint = copy_of(seeing_checkpoint(name))
    text = json.loads((checkpoint / "config.json").read_text())["text_config"]
    for field in ("num_experts_per_tok", "top_k_experts"):
        if text.get(field):  # all of them, or rounding would decide a close call
            text[field] = text.get("num_experts") or text["num_local_experts"]
    edit_json(checkpoint / "config.json", text_config=text)
    check_against_transformers(checkpoint, name, engine_for(checkpoint, **BUILD), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_same_bits(name, card, seeing_checkpoint, engine_for):
    check_same_bits(engine_for(seeing_checkpoint(name), **BUILD))


@pytest.mark.slow
def test_two_ranks(ranks, seeing_checkpoint, engine_for):
    checkpoint = seeing_checkpoint("qwen3_vl")
    engine = engine_for(checkpoint, **BUILD, tp_size=2)
    check_against_transformers(checkpoint, "qwen3_vl", engine, 1e-2)
