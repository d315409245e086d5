"""The batch-invariance guarantee on the cpu target, in every format."""

import pytest

from api.invariance import CHECKS, Workload, check_batched
from support.checkpoints import SMOLLM2

FORMATS = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "qformat": "int8"},
    "fp8": {"dtype": "bfloat16", "qformat": "fp8"},
    "int4": {"dtype": "bfloat16", "qformat": "int4"},
    "fp8_cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
    "int8_cache": {"dtype": "bfloat16", "kv_cache_dtype": "int8"},
}
MODELS = [f"{family}-{name}" for family in ("llama", "gpt2") for name in FORMATS]
MODELS.append(pytest.param("smollm2-int4", marks=pytest.mark.real_model))


@pytest.fixture(scope="module", params=MODELS)
def workload(request, engine_for, tiny_checkpoint):
    family, name = request.param.split("-")
    if family == "smollm2":
        return Workload(
            engine_for(SMOLLM2, qformat=name), prompt_lengths=(30, 31, 37), max_tokens=4
        )
    return Workload(engine_for(tiny_checkpoint(family), **FORMATS[name]))


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_same_bits(workload, check):
    check(workload)


def test_same_bits_on_two_threads(workload):
    check_batched(workload, num_threads=2)
