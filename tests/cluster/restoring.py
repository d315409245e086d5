"""A check that serves any engine on any target: restored KV gives the bits of computed KV."""

import trtstack.executor as trtllm
from api.executor_helpers import open_executor


def open_with_tiers(engine, **kv_cache):
    return open_executor(engine, kv_cache_config=trtllm.KvCacheConfig(**kv_cache))


def tier_stats(executor):
    """Of its last tier, once everything has been written."""
    executor.shutdown()
    return executor.get_latest_iteration_stats()[-1].kv_tier_stats[-1]


def check_restored(workload, **tiers):
    """One executor fills the tiers, and a new one must find every whole block there."""
    block = workload.tokens_per_block
    whole = [(len(request.input_token_ids) - 1) // block * block for request in workload.requests]
    for request in workload.requests:  # or a tiny model on a busy machine would rather recompute
        request.kv_transfer = trtllm.KvTransfer.RECEIVE
    for expected in ([0] * len(whole), whole):
        with open_with_tiers(workload.engine, enable_partial_reuse=False, **tiers) as executor:
            assert [result.num_cached_tokens for result in workload.check(executor)] == expected
