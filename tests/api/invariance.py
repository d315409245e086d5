"""Checks that a request's tokens and log-probabilities depend on nothing but the request.

Each check takes a `Workload`, so the same ones serve any engine on any target. Each also shows from
the statistics that what it varies really happened.
"""

import copy
import functools
import random

import trtstack.executor as trtllm
from api.executor_helpers import final_results, open_executor
from support.plans import read_plan
from trtstack.engine import Engine


class Workload:
    """A greedy and a seeded request for each prompt length, and what each gives when run alone."""

    def __init__(self, engine, prompt_lengths=(1, 30, 32, 63, 97, 290), max_tokens=20):
        self.engine = engine
        description = Engine.open(engine)
        self.is_hybrid = "state_bytes" in read_plan(engine)  # which reuses only whole blocks
        self.tokens_per_block = description.config["build_config"]["tokens_per_block"]
        rng = random.Random(0)
        self.greedy, self.seeded = [], []
        for length in prompt_lengths:
            for requests, sampling in ((self.greedy, {}), (self.seeded, _seeded(length))):
                prompt = rng.choices(range(description.vocab_size), k=length)
                requests.append(_request(prompt, max_tokens, **sampling))
        self.requests = self.greedy + self.seeded

    @functools.cached_property
    def expected(self):
        with self.open(reuse=False) as executor:
            return [run(executor, [request])[0] for request in self.requests]

    def open(self, *, reuse, partial_reuse=True, pool_tokens=None, **config):
        config["kv_cache_config"] = trtllm.KvCacheConfig(
            reuse, pool_tokens, enable_partial_reuse=partial_reuse and not self.is_hybrid
        )
        return open_executor(self.engine, iter_stats_max_iterations=100_000, **config)

    def check(self, executor):
        """Runs every request at once, and returns the results."""
        results = run(executor, self.requests)
        assert list(map(bits, results)) == list(map(bits, self.expected))
        return results


def _seeded(seed):
    return {
        "seed": seed,
        "temperature": 0.9,
        "top_k": 50,
        "top_p": 0.95,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.3,
    }


def _request(prompt, max_tokens, **sampling):
    return trtllm.Request(
        prompt,
        max_tokens,
        sampling_config=trtllm.SamplingConfig(**sampling),
        output_config=trtllm.OutputConfig(exclude_input_from_output=True, top_log_probs=3),
    )


def run(executor, requests):
    return [final_results(executor, id)[0] for id in executor.enqueue_requests(requests)]


def bits(result):
    """A float32 is exact as a Python float, so equal values are equal bits."""
    assert len(result.top_log_probs) == len(result.output_token_ids[0]) > 0
    return list(zip(result.output_token_ids[0], result.top_log_probs, strict=True))


def _steps(executor):
    executor.shutdown()  # so that the last step has been recorded
    return [stats.inflight_batching_stats for stats in executor.get_latest_iteration_stats()]


def check_batched(workload, **config):
    with workload.open(reuse=False, **config) as executor:
        workload.check(executor)
        assert max(step.num_gen_requests for step in _steps(executor)) == len(workload.requests)


def check_chunked(workload):
    policies = trtllm.ContextChunkingPolicy
    for size, policy in ((7, policies.FIRST_COME_FIRST_SERVED), (37, policies.EQUAL_PROGRESS)):
        scheduler = trtllm.SchedulerConfig(context_chunking_policy=policy)
        with workload.open(
            reuse=False, max_num_tokens=size, scheduler_config=scheduler
        ) as executor:
            workload.check(executor)
            steps = _steps(executor)
        assert max(step.num_ctx_tokens for step in steps) == size
        assert any(step.num_context_requests and step.num_gen_requests for step in steps)


def check_whole_blocks_from_the_cache(workload):
    with workload.open(reuse=True, partial_reuse=False) as executor:
        workload.check(executor)
        cached = [result.num_cached_tokens for result in workload.check(executor)]
        assert executor.get_latest_iteration_stats()[-1].kv_cache_stats.reused_blocks > 0
    block = workload.tokens_per_block
    assert cached == [(len(r.input_token_ids) - 1) // block * block for r in workload.requests]


def check_partial_blocks_from_the_cache(workload):
    """The cached sequences part from the prompts inside a block."""
    shared = [2 * len(request.input_token_ids) // 3 for request in workload.requests]
    relatives = [
        _request([*request.input_token_ids[:count], 1, 2, 3], 1)
        for request, count in zip(workload.requests, shared, strict=True)
    ]
    with workload.open(reuse=True) as executor:
        run(executor, relatives)
        assert [result.num_cached_tokens for result in workload.check(executor)] == shared
    assert any(count % workload.tokens_per_block for count in shared)


def check_generated_tokens_as_prompt(workload):
    """Decoding, prefilling and reusing the same tokens must agree."""
    expected = [bits(result) for result in workload.expected[: len(workload.greedy)]]
    half = len(expected[0]) // 2
    resumed = [
        _request(request.input_token_ids + [token for token, _ in done[:half]], len(done) - half)
        for request, done in zip(workload.greedy, expected, strict=True)
    ]
    with workload.open(reuse=True) as executor:
        run(executor, workload.greedy)
        reused = run(executor, resumed)
        for request in resumed:
            request.cache_salt = "cold"
        computed = run(executor, resumed)
    for request, warm, cold, done in zip(resumed, reused, computed, expected, strict=True):
        assert bits(warm) == bits(cold) == done[half:]
        assert workload.is_hybrid or warm.num_cached_tokens == len(request.input_token_ids) - 1
        assert cold.num_cached_tokens == 0


def check_preempted(workload):
    """Two requests share a pool that holds all of the first, and only the second's prompt."""
    scheduler = trtllm.SchedulerConfig(trtllm.CapacitySchedulerPolicy.MAX_UTILIZATION)
    block, count = workload.tokens_per_block, len(workload.greedy)
    for reuse in (False, True):
        steps = []
        for index, request in enumerate(workload.greedy):
            length = len(request.input_token_ids)
            at_start, at_end = (-(-n // block) for n in (length, length + request.max_tokens - 1))
            if at_start == at_end:
                continue
            config = {"pool_tokens": (at_end + at_start) * block, "scheduler_config": scheduler}
            with workload.open(reuse=reuse, **config) as executor:
                results = run(executor, workload.requests[index::count])
                steps += _steps(executor)
            assert list(map(bits, results)) == list(map(bits, workload.expected[index::count]))
        assert any(step.num_paused_requests for step in steps)


def check_sequences_of_one_request(workload):
    """Sequence i, which shares the prompt's blocks, is the request with the seed raised by i."""
    request = copy.deepcopy(workload.seeded[-1])
    request.sampling_config.seed -= 1
    request.sampling_config.num_return_sequences = 3
    with workload.open(reuse=True) as executor:
        first, second, _ = final_results(executor, executor.enqueue_request(request))
    assert bits(second) == bits(workload.expected[-1]) != bits(first)


def check_prompt_log_probs(workload):
    """Scoring a sequence as a prompt, in chunks and with a warm cache, repeats its generation."""
    request, generated = workload.seeded[-1], workload.expected[-1]
    scoring = _request(request.input_token_ids + generated.output_token_ids[0], 1)
    scoring.output_config.prompt_log_probs = 3
    with workload.open(reuse=True, max_num_tokens=23) as executor:
        [cold], [warm] = run(executor, [scoring]), run(executor, [scoring])
    assert len(cold.prompt_log_probs) == len(scoring.input_token_ids) - 1
    assert cold.prompt_log_probs == warm.prompt_log_probs
    assert cold.prompt_log_probs[-request.max_tokens :] == generated.top_log_probs


def _drafts(executor):
    """How many draft tokens were verified, and how many of them accepted."""
    executor.shutdown()
    stats = executor.get_latest_iteration_stats()[-1].spec_decoding_stats
    return stats.num_draft_tokens, stats.num_accepted_tokens


def check_drafts_from_an_engine(workload):
    """The engine drafts for itself. Sharing the target's noise, it is always right."""
    config = trtllm.SpeculativeConfig(draft_engine=workload.engine, max_draft_len=3, adaptive=False)
    requests = [workload.greedy[0], workload.seeded[1]]
    expected = [workload.expected[0], workload.expected[len(workload.greedy) + 1]]
    with workload.open(reuse=True, speculative_config=config) as executor:
        assert list(map(bits, run(executor, requests))) == list(map(bits, expected))
        drafted, accepted = _drafts(executor)
    assert drafted == accepted > 0


def check_drafts_from_the_context(workload):
    """Each token is a toss between two, so there is always a match, and it is often wrong."""
    prompt = random.Random(0).choices((1, 2), k=workload.tokens_per_block - 3)
    request = _request(prompt, 12, top_k=2, temperature=50, frequency_penalty=20)
    request.logit_bias = {1: 1000, 2: 1000}
    with workload.open(reuse=False) as executor:
        [expected] = run(executor, [request])
    config = trtllm.SpeculativeConfig(max_draft_len=3, adaptive=False)
    with workload.open(reuse=True, speculative_config=config) as executor:
        assert bits(*run(executor, [request])) == bits(expected)
        drafted, accepted = _drafts(executor)
    assert drafted > accepted > 0


CHECKS = [
    check_batched,
    check_chunked,
    check_whole_blocks_from_the_cache,
    check_partial_blocks_from_the_cache,
    check_generated_tokens_as_prompt,
    check_preempted,
    check_sequences_of_one_request,
    check_prompt_log_probs,
    check_drafts_from_an_engine,
    check_drafts_from_the_context,
]
HYBRID_CHECKS = [check for check in CHECKS if check is not check_partial_blocks_from_the_cache]
