"""KV tiers on the cuda target."""

import pytest

from accuracy.cuda_reference import LIMITS
from api.invariance import Workload
from cluster.restoring import check_restored

NARROW = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}
ENGINES = {
    "an fp8 cache": ("llama", {"kv_cache_dtype": "fp8"}),
    "windowed and full layers on two ranks": ("qwen2", {"tp_size": 2}),
}


@pytest.mark.parametrize("name", ENGINES)
def test_restored_kv_gives_the_same_bits(name, emulate, tiny_checkpoint, engine_for, tmp_path):
    emulate(sm=90, devices=2)
    family, options = ENGINES[name]
    engine = engine_for(tiny_checkpoint(family, **NARROW), **LIMITS, **options)
    check_restored(Workload(engine, prompt_lengths=(99,), max_tokens=3), disk_cache_path=tmp_path)
