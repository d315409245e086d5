"""`trtstack.executor` keeps TensorRT-LLM's semantics."""

import json
import pickle
import tracemalloc
from datetime import timedelta

import numpy as np
import pytest

import trtstack.executor as trtllm
from api.executor_helpers import all_results, complete, final_results, open_executor
from api.scripted_model import ENDLESS, NAN_ID, PROMPT_IDS, SCRIPT
from trtstack.executor import FinishReason, OutputConfig, Request, SamplingConfig

BRIEFLY = timedelta(milliseconds=1)
GENERATED_ONLY = OutputConfig(exclude_input_from_output=True)


def generate(executor, max_tokens=8, **fields):
    result = complete(executor, PROMPT_IDS, max_tokens, output_config=GENERATED_ONLY, **fields)
    return result.output_token_ids[0], result.finish_reasons[0]


def test_one_final_response_includes_the_prompt(executor):
    request_id = executor.enqueue_request(Request(PROMPT_IDS, 4, client_id=77))
    [response] = executor.await_responses()
    assert (response.request_id, response.client_id) == (request_id, 77)
    assert not response.has_error()
    result = response.result
    assert result.is_final and result.is_sequence_final
    assert result.output_token_ids == [PROMPT_IDS + SCRIPT[:4]]
    assert (result.finish_reasons, result.decoding_iter) == ([FinishReason.LENGTH], 4)
    assert result.log_probs is result.context_logits is result.request_perf_metrics is None


def test_streaming_sends_new_tokens_and_cumulative_log_probs(executor):
    request = Request(PROMPT_IDS, 6, streaming=True, output_config=OutputConfig(True))
    results = all_results(executor, executor.enqueue_request(request))
    assert [token for result in results for token in result.output_token_ids[0]] == SCRIPT[:6]
    assert [len(result.log_probs[0]) for result in results] == [r.decoding_iter for r in results]
    assert results[-1].cum_log_probs == [pytest.approx(sum(results[-1].log_probs[0]))]

    request.return_all_generated_tokens = True
    for result in all_results(executor, executor.enqueue_request(request)):
        assert result.output_token_ids == [SCRIPT[: result.decoding_iter]]


@pytest.mark.parametrize("resends", [False, True])
def test_the_results_of_a_stream_share_what_they_repeat(executor, resends):
    output = OutputConfig(True, return_generation_logits=resends, top_log_probs=1)
    request = Request(
        PROMPT_IDS, 1500, streaming=True, output_config=output, return_all_generated_tokens=resends
    )
    request_id = executor.enqueue_request(request)
    executor.shutdown()
    tracemalloc.start()
    results = all_results(executor, request_id)
    last = results[-1]
    for count, result in list(enumerate(results, 1))[::10]:
        assert result.log_probs == [last.log_probs[0][:count]]
        assert (
            len(result.output_token_ids[0])
            == len(result.top_log_probs)
            == (count if resends else 1)
        )
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(results) == 1500 and held < 1500 * 3000  # copies take 24,000 bytes a result
    assert pickle.loads(pickle.dumps(results[7])).log_probs == results[7].log_probs
    if resends:
        np.testing.assert_array_equal(results[7].generation_logits, last.generation_logits[:, :8])
        assert np.shares_memory(results[-2].generation_logits, results[-3].generation_logits)


def test_the_sequences_of_a_request_share_its_prompts_logits(executor):
    output = OutputConfig(return_context_logits=True, prompt_log_probs=2)
    alone = complete(executor, PROMPT_IDS, 2, output_config=output)
    sampling = SamplingConfig(num_return_sequences=5)
    request = Request(PROMPT_IDS, 2, sampling_config=sampling, output_config=output)
    results = final_results(executor, executor.enqueue_request(request))
    for result in results:
        np.testing.assert_array_equal(result.context_logits, alone.context_logits)
        assert np.shares_memory(result.context_logits, results[0].context_logits)
        assert not result.context_logits.flags.writeable
        assert result.prompt_log_probs == alone.prompt_log_probs
    assert alone.context_logits.flags.writeable


def test_ways_to_end(executor):
    assert generate(executor, end_id=SCRIPT[3]) == (SCRIPT[:3], FinishReason.END_ID)
    assert generate(executor, end_id=SCRIPT[5], end_ids=[SCRIPT[2]])[0] == SCRIPT[:2]
    assert generate(executor, stop_words=[SCRIPT[2:4]]) == (SCRIPT[:4], FinishReason.STOP_WORDS)
    assert generate(executor, 50, end_id=-1) == ((2 * SCRIPT)[:50], FinishReason.LENGTH)
    tokens, reason = generate(executor, ENDLESS, allotted_time_ms=20)
    assert reason is FinishReason.TIMED_OUT and len(tokens) < ENDLESS


def test_biases_and_bad_words(executor):
    dense = np.zeros(executor.limits.vocab_size, np.float16)
    dense[9] = 10
    assert generate(executor, embedding_bias=dense)[0] == SCRIPT[:8]
    assert generate(executor, embedding_bias=dense, logit_bias={9: 10})[0] == [9] * 8
    tokens, _ = generate(executor, 3, bad_words=[SCRIPT[1:3]])
    assert tokens[:2] == SCRIPT[:2] and tokens[2] != SCRIPT[2]
    with pytest.raises(ValueError, match="embedding_bias has 5 values"):
        generate(executor, embedding_bias=dense[:5])


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ({"temperature": 0.7}, True),
        ({"temperature": 100}, True),
        ({"min_p": 0.01}, True),
        ({"top_p": 1}, True),
        ({"temperature": 1, "min_p": 0, "seed": 5}, False),  # what clients send unasked
        ({"temperature": 0, "top_k": 50}, False),
        ({"temperature": 100, "top_k": 1}, False),
    ],
)
def test_which_options_turn_sampling_on(random_engine, options, samples):
    with open_executor(random_engine) as executor:
        given, greedy, sampled = (
            complete(executor, [1, 2], 12, sampling_config=SamplingConfig(**config))
            for config in (options, {}, {"top_k": 0} | options)
        )
    assert (given != greedy) == samples
    assert given == (sampled if samples else greedy)


def test_numpy_in_and_out(random_engine):
    output = OutputConfig(True, True, True, True, top_log_probs=2, prompt_log_probs=0)
    prompt = np.arange(40, dtype=np.int64)
    with open_executor(random_engine) as executor:
        result = complete(executor, prompt, np.int32(5), output_config=output)
        with pytest.raises(ValueError, match="input_token_ids has the wrong type"):
            executor.enqueue_request(Request(prompt.astype(np.float32), 5))
    assert (result.context_logits.shape, result.context_logits.dtype) == ((40, 300), np.float32)
    assert result.generation_logits.shape == (1, 5, 300)
    [tokens], [logits] = result.output_token_ids, result.generation_logits
    assert logits.argmax(axis=1).tolist() == tokens
    np.testing.assert_array_equal(result.context_logits[-1], logits[0])

    def log_softmax(rows):
        return rows - np.logaddexp.reduce(rows.astype(np.float64), axis=1, keepdims=True)

    assert result.log_probs[0] == pytest.approx(log_softmax(logits).max(axis=1), abs=1e-5)
    tops = [[token for token, _ in scored.top] for scored in result.top_log_probs]
    assert tops == np.argsort(-logits)[:, :2].tolist()
    expected = log_softmax(result.context_logits)[np.arange(39), prompt[1:]]
    assert [s.log_prob for s in result.prompt_log_probs] == pytest.approx(expected, abs=1e-5)


def test_several_sequences_share_one_id(executor):
    request = Request(PROMPT_IDS, 4, sampling_config=SamplingConfig(num_return_sequences=3))
    results = all_results(executor, executor.enqueue_request(request))
    assert sorted(result.sequence_index for result in results) == [0, 1, 2]
    assert [result.is_final for result in results] == [False, False, True]


def test_the_forms_of_await_responses(executor):
    assert executor.await_responses(BRIEFLY) == executor.await_responses(timeout=BRIEFLY) == []
    slow, first, second = executor.enqueue_requests([Request([1], n) for n in (ENDLESS, 1, 2)])
    by_request = executor.await_responses([second, first])
    assert [[r.request_id for r in responses] for responses in by_request] == [[second], [first]]
    assert executor.await_responses(slow, BRIEFLY) == []
    assert executor.await_responses(id=slow, timeout=timedelta(0)) == []
    assert executor.await_responses(ids=[first, slow], timeout=BRIEFLY) == [[], []]
    with pytest.raises(ValueError, match="already been taken"):
        executor.await_responses(first)
    with pytest.raises(TypeError, match="timedelta"):
        executor.await_responses(slow, 100)


def test_leaving_the_block_finishes_requests_but_an_error_cancels_them(scripted_engine):
    with open_executor(scripted_engine) as executor:
        request_id = executor.enqueue_request(Request(PROMPT_IDS, 200))
    assert executor.get_num_responses_ready() == executor.get_num_responses_ready(request_id) == 1
    assert executor.await_responses()[0].result.finish_reasons == [FinishReason.LENGTH]
    assert executor.await_responses() == []
    assert not executor.can_enqueue_requests()
    with pytest.raises(RuntimeError, match="shut"):
        executor.enqueue_request(Request(PROMPT_IDS, 1))

    with pytest.raises(ZeroDivisionError), open_executor(scripted_engine) as executor:
        executor.enqueue_request(Request(PROMPT_IDS, ENDLESS))
        raise ZeroDivisionError
    assert executor.await_responses()[0].result.finish_reasons == [FinishReason.CANCELLED]


def test_a_cancelled_stream_with_log_probs_ends_once_and_others_go_on(executor):
    output = OutputConfig(True, top_log_probs=2)
    doomed = executor.enqueue_request(Request([1], ENDLESS, streaming=True, output_config=output))
    other = executor.enqueue_request(Request(PROMPT_IDS, 300, output_config=GENERATED_ONLY))
    executor.await_responses(doomed)
    executor.cancel_request(doomed)
    *earlier, last = all_results(executor, doomed)
    assert not any(result.is_sequence_final for result in earlier)
    assert last.finish_reasons == [FinishReason.CANCELLED]
    assert len(last.log_probs[0]) == last.decoding_iter > 0
    assert final_results(executor, other)[0].output_token_ids == [(10 * SCRIPT)[:300]]


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (Request([], 1), "empty"),
        (Request([1, 320], 1), "token id 320"),
        (Request([-1], 1), "token id -1"),
        (Request([1], 0), "max_tokens"),
        (Request([1] * 65536, 1), "65536 tokens.*65536"),
        (Request([1], 1, end_id=320), "token id 320"),
        (Request([1], 1, stop_words=[[999]]), "stop_words.*999"),
        (Request([1], 1, logit_bias={999: 1}), "logit_bias.*999"),
        (Request([1, NAN_ID], 1), "NaN"),
    ],
)
def test_a_bad_request_fails_alone(executor, bad, complaint):
    good = Request(PROMPT_IDS, 4, output_config=GENERATED_ONLY)
    bad_id, good_id = executor.enqueue_requests([bad, good])
    [response] = executor.await_responses(bad_id)
    assert response.has_error()
    with pytest.raises(RuntimeError, match=complaint) as raised:
        _ = response.result
    assert response.error_msg in str(raised.value)
    assert final_results(executor, good_id)[0].output_token_ids == [SCRIPT[:4]]
    assert generate(executor)[0] == SCRIPT[:8]


@pytest.mark.parametrize("policy", trtllm.CapacitySchedulerPolicy)
def test_whatever_is_accepted_fits_the_pool(scripted_engine, policy):
    config = {
        "kv_cache_config": trtllm.KvCacheConfig(max_tokens=128),
        "scheduler_config": trtllm.SchedulerConfig(policy),
    }
    with open_executor(scripted_engine, **config) as executor:
        assert executor.limits.max_seq_len == 128
        lengths = range(95, 130)
        ids = executor.enqueue_requests([Request([n] * n, 1000) for n in lengths])
        executor.cancel_request(ids[0])
        for length, [response] in zip(lengths[1:], executor.await_responses(ids[1:]), strict=True):
            assert response.has_error() == (length >= 128)
            assert response.has_error() or len(response.result.output_token_ids[0]) == 128


def test_a_full_queue_takes_nothing(scripted_engine):
    with open_executor(scripted_engine, max_queue_size=2, max_batch_size=1) as executor:
        with pytest.raises(trtllm.QueueFullError):
            executor.enqueue_requests([Request([1], 1)] * 10)
        assert generate(executor)[0] == SCRIPT[:8]
    assert executor.await_responses() == []


def test_static_batching_admits_nothing_until_the_batch_has_ended(scripted_engine):
    config = {"batching_type": trtllm.BatchingType.STATIC, "max_batch_size": 2}
    with open_executor(scripted_engine, **config) as executor:
        executor.enqueue_requests([Request([1], n) for n in (1, 5, 1)])
    steps = [stats.inflight_batching_stats for stats in executor.get_latest_iteration_stats()]
    assert not any(step.num_context_requests and step.num_gen_requests for step in steps)
    assert sum(step.num_context_requests for step in steps) == 3


def test_salts_keep_cached_prompts_apart(executor):
    salts = [
        {},
        {"cache_salt_id": 0},
        {"cache_salt_id": 1},
        {"cache_salt_id": 1, "cache_salt": "a"},
    ]
    salts += [{"cache_salt": text} for text in ("1", "1:", "1:a", "None:", "a", "a\0", "\0")]
    for expected in (0, 32):
        cached = [complete(executor, [5] * 40, 1, **salt).num_cached_tokens for salt in salts]
        assert cached == [expected] * len(salts)


def test_a_right_guess_at_a_token_looks_like_a_wrong_one(executor):
    secret, metrics = list(range(100, 180)), OutputConfig(return_perf_metrics=True)
    complete(executor, secret, 1)
    for known in (0, 32, 40, 61, 64, 78):
        right, wrong = (
            complete(executor, [*secret[:known], guess, 5], 1, output_config=metrics)
            for guess in (secret[known], 7)
        )
        assert right.num_cached_tokens == wrong.num_cached_tokens == known // 32 * 32
        blocks = [result.request_perf_metrics.kv_cache_metrics for result in (right, wrong)]
        assert blocks[0] == blocks[1]


def test_requests_that_could_each_fill_the_pool_run_side_by_side(scripted_engine):
    pool = trtllm.KvCacheConfig(max_tokens=1024)
    with open_executor(scripted_engine, kv_cache_config=pool) as executor:
        executor.enqueue_requests([Request([i], ENDLESS, end_id=SCRIPT[5]) for i in range(3, 15)])
    steps = [stats.inflight_batching_stats for stats in executor.get_latest_iteration_stats()]
    assert max(step.num_scheduled_requests for step in steps) == 12


def test_statistics(scripted_engine):
    with open_executor(scripted_engine, request_stats_max_iterations=10) as executor:
        result = complete(
            executor, [5] * 40, 3, output_config=OutputConfig(return_perf_metrics=True)
        )
    timing = result.request_perf_metrics.timing_metrics
    assert timing.arrival_time <= timing.first_token_time <= timing.last_token_time
    assert result.request_perf_metrics.kv_cache_metrics.num_new_allocated_blocks == 2

    first, *_, last = executor.get_latest_iteration_stats()
    assert first.inflight_batching_stats.num_ctx_tokens == 40
    assert last.kv_cache_stats.free_num_blocks == last.kv_cache_stats.max_num_blocks
    as_json = json.loads(first.to_json_str())
    assert as_json["iterLatencyMS"] == first.iter_latency_ms
    assert as_json["kvCacheStats"]["tokensPerBlock"] == 32
    assert executor.get_latest_iteration_stats() == []
    [last_seen] = json.loads(executor.get_latest_request_stats()[-1].to_json_str())["requestStats"]
    assert (last_seen["stage"], last_seen["numGeneratedTokens"]) == ("GENERATION_COMPLETE", 3)


def test_what_cannot_be_opened_is_explained(scripted_engine, tmp_path):
    with pytest.raises(RuntimeError, match="nowhere"):
        trtllm.Executor(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="ENCODER_ONLY"):
        trtllm.Executor(scripted_engine, trtllm.ModelType.ENCODER_ONLY)
    with pytest.raises(ValueError, match="max_batch_size"):
        open_executor(scripted_engine, max_batch_size=0)


def test_a_requests_metrics_count_its_drafts(random_engine):
    drafts = trtllm.SpeculativeConfig(draft_engine=random_engine, max_draft_len=3, adaptive=False)
    config = trtllm.ExecutorConfig(num_threads=1, speculative_config=drafts)
    outputs = trtllm.OutputConfig(return_perf_metrics=True)
    with trtllm.Executor(random_engine, executor_config=config) as executor:
        executor.enqueue_request(trtllm.Request([1, 2, 3], 9, output_config=outputs))
        [response] = executor.await_responses()
    # The prompt's step gives one token, and each of two more gives three drafts and one more.
    counts = response.result.request_perf_metrics.speculative_decoding
    assert (counts.total_draft_tokens, counts.acceptance_rate) == (6, 1)
