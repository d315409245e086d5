"""Checks of beam search that hold on any target."""

import trtstack.executor as trtllm
from accuracy.comparison import random_ids
from api.executor_helpers import final_results, open_executor


def search(prompt, max_tokens, width, sampling=None, **fields):
    config = trtllm.SamplingConfig(width, **sampling or {})
    output = trtllm.OutputConfig(exclude_input_from_output=True, return_log_probs=True)
    return trtllm.Request(
        prompt, max_tokens, sampling_config=config, output_config=output, **fields
    )


def run_all(executor, requests):
    return [final_results(executor, id)[0] for id in executor.enqueue_requests(requests)]


def check_beams_keep_their_bits(engine, prompt_length=50, max_tokens=20, width=4):
    """Alone; then in a crowd whose pool is too small; then each beam as a prompt of its own."""
    prompt = random_ids(prompt_length)
    searches = [
        search(prompt, max_tokens, width),
        search(prompt[1:], max_tokens, width, {"no_repeat_ngram_size": 1}),  # which reads logits
    ]
    with open_executor(engine) as executor:
        alone = [run_all(executor, [request])[0] for request in searches]
        steps = [step.inflight_batching_stats for step in executor.get_latest_iteration_stats()]
        assert sum(step.num_ctx_tokens for step in steps) == 2 * prompt_length - 1
        scoring = trtllm.OutputConfig(prompt_log_probs=0)
        for result, request in zip(alone, searches, strict=True):
            assert len(set(map(tuple, result.output_token_ids))) == width
            text = [*request.input_token_ids, *result.output_token_ids[-1]]
            [scored] = run_all(executor, [trtllm.Request(text, 1, output_config=scoring)])
            log_probs = [token.log_prob for token in scored.prompt_log_probs]
            assert log_probs[-max_tokens:] == result.log_probs[-1]

    pool = trtllm.KvCacheConfig(max_tokens=prompt_length + max_tokens + 64)
    with open_executor(engine, kv_cache_config=pool, max_num_tokens=24) as executor:
        crowd = run_all(executor, [trtllm.Request(prompt[2:9], max_tokens), *searches])
        steps = [step.inflight_batching_stats for step in executor.get_latest_iteration_stats()]
    assert sum(step.num_paused_requests for step in steps) > 0
    assert list(map(_bits, crowd[1:])) == list(map(_bits, alone))


def _bits(result):
    return result.output_token_ids, result.log_probs, [beam.beam_score for beam in result.beams]
