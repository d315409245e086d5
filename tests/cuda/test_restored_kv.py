"""KV tiers on the cuda target."""

import pytest

from accuracy.cuda_reference import LIMITS
from api.invariance import Workload
from cluster.restoring import check_restored

NARROW = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}


@pytest.fixture
def check_same_bits(tiny_checkpoint, engine_for, tmp_path):
    def check(family, **options):
        engine = engine_for(tiny_checkpoint(family, **NARROW), **LIMITS, **options)
        workload = Workload(engine, prompt_lengths=(99,), max_tokens=3)
        check_restored(workload, disk_cache_path=tmp_path)

    return check


def test_an_fp8_cache(card, check_same_bits):
    check_same_bits("llama", kv_cache_dtype="fp8")


@pytest.mark.slow
def test_windowed_and_full_layers(card, check_same_bits):
    check_same_bits("qwen2")


def test_windowed_and_full_layers_on_two_ranks(ranks, check_same_bits):
    check_same_bits("qwen2", tp_size=2)
