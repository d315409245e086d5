"""LongRoPE: a sequence's length picks its factors, for all of its tokens."""

import numpy as np
import pytest
import torch

import trtstack.executor as trtllm
from accuracy.comparison import (
    error_of_crossing,
    load_reference,
    prefill_and_decode_logits,
    random_ids,
    reference_logits,
)
from api import invariance
from api.executor_helpers import complete, final_results, open_executor
from api.invariance import Workload, bits, run
from support.checkpoints import TINY_CONFIGS, WINDOW
from trtstack.engine import Engine

SHORT = TINY_CONFIGS["phi3"]["original_max_position_embeddings"]
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def engine(tiny_checkpoint, engine_for):
    return engine_for(tiny_checkpoint("phi3"))


@pytest.fixture(scope="module")
def reference(tiny_checkpoint):
    return load_reference(tiny_checkpoint("phi3"))


@pytest.fixture(scope="module")
def workload(engine):
    """Some stay short, some cross at their first token or later, and some start long."""
    return Workload(engine, prompt_lengths=(9, 50, SHORT - 1, SHORT, SHORT + 1, 150))


@pytest.mark.parametrize("length", [30, SHORT, SHORT + 1, 150])
def test_a_prompt_has_transformers_logits(length, engine, reference):
    logits, ids = prefill_and_decode_logits(engine, random_ids(length), 0)
    assert np.abs(logits - reference_logits(reference, ids)).max() < TOLERANCE


@pytest.mark.parametrize("ranks", [1, 2])
def test_crossing_gives_what_generate_does(ranks, tiny_checkpoint, engine_for, reference):
    prompt, wanted = random_ids(SHORT - 5), trtllm.OutputConfig(return_generation_logits=True)
    with open_executor(engine_for(tiny_checkpoint("phi3"), tp_size=ranks)) as executor:
        result = complete(executor, prompt, 12, output_config=wanted)
    settings = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    expected = reference.generate(torch.tensor([prompt]), do_sample=False, **settings)
    assert result.output_token_ids == expected.sequences.tolist()
    assert (
        np.abs(result.generation_logits[0] - torch.cat(expected.logits).numpy()).max() < TOLERANCE
    )


@pytest.mark.parametrize(
    "check",
    [
        invariance.check_batched,
        invariance.check_chunked,
        invariance.check_preempted,
        invariance.check_sequences_of_one_request,
        invariance.check_prompt_log_probs,
    ],
)
def test_same_bits(check, workload):
    check(workload)


@pytest.mark.parametrize("policy", trtllm.CapacitySchedulerPolicy)
def test_same_bits_in_a_tight_pool(policy, workload):
    scheduler = trtllm.SchedulerConfig(policy)
    with workload.open(reuse=True, pool_tokens=256, scheduler_config=scheduler) as executor:
        workload.check(executor)


@pytest.mark.parametrize("reuse", [False, True])
def test_sequences_of_one_request_cross_apart(reuse, engine):
    def outputs(executor, seed, count):
        sampling = trtllm.SamplingConfig(seed=seed, top_k=50, num_return_sequences=count)
        scores = trtllm.OutputConfig(exclude_input_from_output=True, top_log_probs=3)
        request = trtllm.Request(random_ids(60), 9, sampling_config=sampling, output_config=scores)
        return list(map(bits, final_results(executor, executor.enqueue_request(request))))

    with open_executor(engine, kv_cache_config=trtllm.KvCacheConfig(reuse)) as executor:
        assert outputs(executor, 1, 3) == [outputs(executor, seed, 1)[0] for seed in (1, 2, 3)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("place", ["pool", "disk"])
def test_short_and_long_share_no_kv(place, order, engine, tmp_path):
    ids, scores = (
        random_ids(150),
        trtllm.OutputConfig(exclude_input_from_output=True, top_log_probs=3),
    )
    first, second = [trtllm.Request(ids[:n], 2, output_config=scores) for n in (40, 150)][::order]
    first.kv_transfer = second.kv_transfer = trtllm.KvTransfer.SEND

    def serve(*requests, folder="tier"):
        cache = trtllm.KvCacheConfig(disk_cache_path=tmp_path / folder)
        with open_executor(engine, kv_cache_config=cache) as executor:
            return [run(executor, [request])[0] for request in requests]

    [alone] = serve(second, folder="other")
    if place == "pool":
        _, after, again = serve(first, second, second)
    else:
        serve(first)
        [after] = serve(second)
        second.kv_transfer = trtllm.KvTransfer.RECEIVE
        [again] = serve(second)
    assert bits(after) == bits(again) == bits(alone)
    assert after.num_cached_tokens == 0 < again.num_cached_tokens


@pytest.mark.parametrize("drafter", ["itself", "one that crosses sooner"])
def test_drafts_change_no_bit(drafter, workload, tiny_checkpoint, engine_for):
    draft = workload.engine
    if drafter != "itself":
        draft = engine_for(tiny_checkpoint("phi3", original_max_position_embeddings=56))
    config = trtllm.SpeculativeConfig(draft_engine=draft, max_draft_len=5, adaptive=False)
    with workload.open(reuse=True, speculative_config=config) as executor:
        workload.check(executor)
        executor.shutdown()
        stats = executor.get_latest_iteration_stats()[-1].spec_decoding_stats
    assert stats.num_draft_tokens > 0
    assert (stats.num_accepted_tokens == stats.num_draft_tokens) == (drafter == "itself")


def test_drafts_from_the_context_stop_at_the_crossing(tiny_checkpoint, engine_for):
    """That check's prompt ends just before a block does."""
    engine = engine_for(tiny_checkpoint("phi3"), tokens_per_block=SHORT)
    invariance.check_drafts_from_the_context(Workload(engine))


def test_a_window_crosses_too(tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint("phi3", sliding_window=WINDOW // 2)
    assert error_of_crossing(engine_for(checkpoint), checkpoint) < TOLERANCE


def test_an_engine_that_stays_short_has_no_long_factors(tiny_checkpoint, engine_for, reference):
    short = engine_for(tiny_checkpoint("phi3"), max_seq_len=SHORT)
    assert "max_short_length" not in Engine.open(short).read_plan(0)
    logits, ids = prefill_and_decode_logits(short, random_ids(40), 20)
    assert np.abs(logits - reference_logits(reference, ids)).max() < TOLERANCE
    with pytest.raises(ValueError, match=str(SHORT)):
        open_executor(short, max_seq_len=SHORT + 1)
