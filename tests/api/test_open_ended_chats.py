"""Chats with no max_tokens, each of which could fill the whole KV pool."""

from api.scripted_model import NAN_ID, TEXT
from trtstack import LLM, SamplingParams
from trtstack.executor import CapacitySchedulerPolicy, KvCacheConfig, SchedulerConfig

CHATS = [[{"role": "user", "content": f"{letter} cat"}] for letter in "abcdefghijkl"]


def chat_in_pool(engine, pool_tokens, chats, params, **options):
    """The answers, and what each step ran."""
    pool = KvCacheConfig(max_tokens=pool_tokens)
    steps_kept = {"iter_stats_max_iterations": 10_000}
    with LLM(engine, num_threads=1, kv_cache_config=pool, **steps_kept, **options) as llm:
        answers = [output.outputs[0] for output in llm.chat(chats, params)]
        return answers, [step.inflight_batching_stats for step in llm.get_stats()]


def test_they_run_side_by_side(scripted_engine):
    params = SamplingParams(max_tokens=None, temperature=0)
    answers, steps = chat_in_pool(scripted_engine, 1024, CHATS, params)
    assert [answer.text for answer in answers] == [TEXT] * len(CHATS)
    assert max(step.num_scheduled_requests for step in steps) == len(CHATS)
    assert sum(step.num_paused_requests for step in steps) == 0


def test_a_policy_that_is_given_holds(scripted_engine):
    params = SamplingParams(max_tokens=None, temperature=0)
    policy = SchedulerConfig(CapacitySchedulerPolicy.GUARANTEED_NO_EVICT)
    _, steps = chat_in_pool(scripted_engine, 1024, CHATS, params, scheduler_config=policy)
    assert max(step.num_scheduled_requests for step in steps) == 1


def test_those_that_outgrow_the_pool_take_turns_and_keep_their_bits(scripted_engine):
    endless = {"max_tokens": None, "ignore_eos": True, "logit_bias": {NAN_ID: -100}}
    params = [
        SamplingParams(temperature=4, seed=seed, logprobs=0, **endless)
        for seed in range(len(CHATS))
    ]
    together, steps = chat_in_pool(scripted_engine, 256, CHATS, params)
    alone, _ = chat_in_pool(scripted_engine, 256, CHATS, params, max_batch_size=1)
    assert together == alone
    assert {answer.finish_reason for answer in together} == {"length"}
    assert 0 < sum(step.num_paused_requests for step in steps) < 3 * len(CHATS)
