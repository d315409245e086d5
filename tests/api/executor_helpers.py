"""Short ways to drive `trtstack.executor`."""

import os

import trtstack.executor as trtllm
from trtstack.engine import Engine


def open_executor(engine, **config):
    if Engine.open(engine).target == "cpu":
        config.setdefault("num_threads", 1)
    elif "TRTSTACK_BACKEND_PATH" not in os.environ:  # a real card, which other tests use meanwhile
        cache = config.setdefault("kv_cache_config", trtllm.KvCacheConfig())
        cache.max_tokens = cache.max_tokens or 32_768
    return trtllm.Executor(engine, trtllm.ModelType.DECODER_ONLY, trtllm.ExecutorConfig(**config))


def all_results(executor, request_id):
    """Every result of a request, as they came. An error response raises."""
    results = []
    while not (results and results[-1].is_final):
        results += [response.result for response in executor.await_responses(request_id)]
    return results


def final_results(executor, request_id):
    """The last result of each sequence, in the order of their indices."""
    finals = [result for result in all_results(executor, request_id) if result.is_sequence_final]
    return sorted(finals, key=lambda result: result.sequence_index)


def complete(executor, prompt, max_tokens, **fields):
    [result] = final_results(
        executor, executor.enqueue_request(trtllm.Request(prompt, max_tokens, **fields))
    )
    return result
