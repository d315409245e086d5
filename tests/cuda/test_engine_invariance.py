"""The batch-invariance guarantee on the cuda target."""

import functools

import pytest

from accuracy.cuda_reference import LIMITS
from api.invariance import CHECKS, Workload

FORMATS = {
    "float16": {},
    "fp8 with an fp8 cache": {"qformat": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"},
    "int4": {"qformat": "int4"},
    "int8": {"qformat": "int8", "dtype": "bfloat16"},
}
NARROW = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 64}
WIDE = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "head_dim": 128}


@functools.cache
def workload_for(engine, on_gpu):
    if on_gpu:  # long enough for several splits of attention, and for every tile of the products
        return Workload(engine, prompt_lengths=(1, 30, 32, 63, 97, 290, 2500))
    return Workload(engine, prompt_lengths=(1, 30, 61), max_tokens=6)


def case(name, check):
    label = check.__name__.removeprefix("check_")
    slow = name != "float16" and label != "batched"
    return pytest.param(name, check, id=f"{name}-{label}", marks=pytest.mark.slow if slow else ())


@pytest.mark.parametrize(("name", "check"), [case(n, c) for n in FORMATS for c in CHECKS])
def test_same_bits(name, check, card, request, tiny_checkpoint, engine_for):
    on_gpu = request.node.get_closest_marker("gpu") is not None
    shape = WIDE if on_gpu else NARROW
    checkpoint = tiny_checkpoint("llama", **shape, max_position_embeddings=4096)
    engine = engine_for(checkpoint, **LIMITS, **FORMATS[name])
    check(workload_for(engine, on_gpu))
