"""The families with recurrent layers on the cuda target."""

import pytest

from accuracy.cuda_reference import LIMITS
from api.invariance import HYBRID_CHECKS, Workload
from cluster.restoring import check_restored
from cuda.test_latent_engines import check_logits
from support.hybrid_configs import HYBRID_CONFIGS

SLOW = pytest.mark.slow
SMALLEST = {"hybrid_override_pattern": "M*", "hidden_size": 32, "n_groups": 1}
SMALLEST |= {"mamba_num_heads": 2, "mamba_head_dim": 16}


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "qwen3_next" else SLOW) for name in HYBRID_CONFIGS],
)
def test_float16(family, card, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint(family)
    check_logits(checkpoint, engine_for(checkpoint, **LIMITS, dtype="float16"), 1e-2)


@SLOW
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_two_ranks(family, ranks, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint(family)
    engine = engine_for(checkpoint, **LIMITS, dtype="float16", tp_size=2)
    check_logits(checkpoint, engine, 1e-2)


@pytest.fixture(scope="module")
def workloads():
    return {}


@SLOW
@pytest.mark.parametrize("check", HYBRID_CHECKS)
def test_same_bits(check, card, request, workloads, tiny_checkpoint, engine_for):
    on_gpu = request.node.get_closest_marker("gpu") is not None
    checkpoint = (
        tiny_checkpoint("qwen3_next") if on_gpu else tiny_checkpoint("nemotron_h", **SMALLEST)
    )
    engine = engine_for(checkpoint, **LIMITS, dtype="bfloat16")
    sizes = {} if on_gpu else {"prompt_lengths": (30, 41), "max_tokens": 6}
    check(workloads.setdefault((engine, on_gpu), Workload(engine, **sizes)))


@SLOW
def test_state_comes_back_from_a_tier(card, tiny_checkpoint, engine_for, tmp_path):
    engine = engine_for(tiny_checkpoint("nemotron_h", **SMALLEST), **LIMITS, dtype="float16")
    check_restored(Workload(engine, prompt_lengths=(35,), max_tokens=2), disk_cache_path=tmp_path)
