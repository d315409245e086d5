"""Layers with a sliding window get a pool for their windows, not for whole sequences."""

import pytest

from api.invariance import Workload
from support.checkpoints import WINDOW

BLOCK = 32


def workload_of(engine):
    return Workload(engine, prompt_lengths=(30, 700), max_tokens=6)


@pytest.mark.parametrize("reuse", [False, True])
def test_a_windowed_pool_stops_at_what_a_batch_can_use(reuse, tiny_checkpoint, engine_for):
    workload = workload_of(engine_for(tiny_checkpoint("qwen2")))
    limits = {"pool_tokens": 100 * BLOCK, "max_batch_size": 2, "max_num_tokens": 2 * BLOCK}
    with workload.open(reuse=reuse, **limits) as executor:
        workload.check(executor)
        workload.check(executor)
        blocks = executor.get_latest_iteration_stats()[-1].kv_cache_stats.max_num_blocks
    assert blocks - 100 < 25


def test_windows_alone_serve_a_sequence_longer_than_their_pool(tiny_checkpoint, engine_for):
    workload = workload_of(engine_for(tiny_checkpoint("mistral")))
    with workload.open(reuse=True, pool_tokens=6 * WINDOW, max_num_tokens=2 * BLOCK) as executor:
        assert executor.limits.max_seq_len == 1024
        workload.check(executor)
