"""The same request gives the same bits on several ranks too."""

import pytest

from api.invariance import CHECKS, Workload, check_batched


@pytest.fixture(scope="module", params=["llama on 3", "mixtral on 2"])
def workload(request, tiny_checkpoint, engine_for):
    """The Llama's ranks differ in their numbers of heads, and two of them share a KV head."""
    family, _, tp_size = request.param.split()
    engine = engine_for(tiny_checkpoint(family), qformat="int4", tp_size=int(tp_size))
    return Workload(engine, prompt_lengths=(1, 30, 63, 97), max_tokens=8)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_batching_reuse_and_preemption_change_no_bit(check, workload):
    check(workload)


def test_the_number_of_threads_changes_no_bit(workload):
    check_batched(workload, num_threads=6)
