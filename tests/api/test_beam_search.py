"""Beam search as each API gives it. tests/accuracy compares the beams with transformers'."""

import numpy as np
import pytest

import trtstack.executor as trtllm
from api.beams import run_all, search
from api.executor_helpers import all_results, open_executor
from api.scripted_model import PROMPT, SCRIPT, TEXT
from trtstack import LLM, RequestError, SamplingParams, StructuredOutputsParams, llmapi
from trtstack.runtime import ModelRunnerCpp

IDS = [3, 1, 4, 1, 5]


def beams(n=3, **fields):
    return SamplingParams(use_beam_search=True, n=n, **{"max_tokens": 8} | fields)


def test_a_result_has_every_beam(random_engine):
    request = search(IDS, 6, 3, end_ids=list(range(0, 300, 6)))
    request.output_config = trtllm.OutputConfig(True, True, True, top_log_probs=2)
    with open_executor(random_engine) as executor:
        [result] = run_all(executor, [request])
    lengths = [len(tokens) - len(IDS) for tokens in result.output_token_ids]
    assert len(set(lengths)) > 1 and trtllm.FinishReason.END_ID in result.finish_reasons
    assert result.cum_log_probs == sorted(result.cum_log_probs, reverse=True)
    assert result.context_logits.shape == (len(IDS), 300)
    assert result.generation_logits.shape == (3, max(lengths), 300)
    for index, (beam, length) in enumerate(zip(result.beams, lengths, strict=True)):
        logits = result.generation_logits[index, :length]
        log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        chosen = log_probs[range(length), result.output_token_ids[index][len(IDS) :]]
        assert result.log_probs[index] == pytest.approx(chosen.tolist(), abs=1e-5)
        total = sum(token.log_prob for token in beam.top_log_probs)
        assert beam.beam_score == result.cum_log_probs[index] == pytest.approx(total)


def test_a_stream_has_the_beams_so_far_and_drafts_change_nothing(random_engine):
    stream = search(IDS * 3, 5, 2, streaming=True, return_all_generated_tokens=True)
    drafts = trtllm.SpeculativeConfig(adaptive=False)
    with open_executor(random_engine, speculative_config=drafts) as executor:
        steps = all_results(executor, executor.enqueue_request(stream))
    with open_executor(random_engine) as executor:
        shorter = run_all(executor, [search(IDS * 3, length, 2) for length in range(1, 6)])
    assert [r.output_token_ids for r in steps] == [r.output_token_ids for r in shorter]


def test_llm_returns_the_n_best(random_llm):
    [four] = random_llm.generate([IDS], beams(4))
    assert len({tuple(output.token_ids) for output in four.outputs}) == 4
    totals = [output.cumulative_logprob for output in four.outputs]
    assert totals == sorted(totals, reverse=True)
    assert random_llm.generate([IDS], beams(2, best_of=4))[0].outputs == four.outputs[:2]
    old = llmapi.SamplingParams(beam_width=4, max_tokens=8)
    assert random_llm.generate_async(IDS, old, streaming=True).result().outputs == four.outputs
    assert [delta.outputs[0] for delta in random_llm.stream(IDS, beams(4))] == four.outputs
    one, greedy = random_llm.generate([IDS] * 2, [beams(1), SamplingParams(top_k=1, max_tokens=8)])
    assert one.outputs == greedy.outputs


def test_text_stop_strings_and_scores(llm):
    def best(**fields):
        params = beams(max_tokens=90, early_stopping="never", logprobs=1, **fields)
        return llm.generate(PROMPT, params).outputs[0]

    assert (best().text, best().token_ids, len(best().logprobs)) == (TEXT, SCRIPT, len(SCRIPT))
    for stop in ("hello", "yz hel"):  # one token, and parts of several
        output = best(stop=stop)
        assert (output.text, output.stop_reason) == (TEXT[: TEXT.index(stop)], stop)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 5}, "max_beam_width is 4"),
        ({"best_of": 2}, "n 3 exceeds best_of 2"),
        ({"length_penalty": float("nan")}, "length_penalty"),
        ({"early_stopping": "soon"}, "early_stopping"),
        ({"no_repeat_ngram_size": -1}, "no_repeat_ngram_size"),
        ({"beam_search_diversity_rate": 0.5}, "beam_search_diversity_rate"),
        ({"structured_outputs": StructuredOutputsParams(regex="a+")}, "with beam search"),
    ],
)
def test_refusals(scripted_engine, fields, cause):
    config = llmapi.BuildConfig(max_beam_width=4)
    llm = LLM(scripted_engine, build_config=config, num_threads=1)
    with llm, pytest.raises(ValueError, match=cause):
        llm.generate(PROMPT, beams(**fields))


def test_too_few_tokens_for_the_beams(random_llm):
    others = list(range(1, 300))
    outputs = random_llm.generate(IDS, beams(bad_token_ids=others)).outputs
    assert [output.token_ids for output in outputs] == [[0] * 8, [], []]
    with pytest.raises(RequestError, match=r"no_repeat_ngram_size, .* allow no token"):
        random_llm.generate(IDS, beams(bad_token_ids=others, no_repeat_ngram_size=2))


def test_model_runner(random_engine, random_llm):
    runner = ModelRunnerCpp.from_dir(random_engine, max_beam_width=3, num_threads=1)
    assert runner.max_beam_width == 3
    fields = {"max_new_tokens": 8, "num_beams": 3, "end_id": -1, "top_k": 1}
    output_ids = runner.generate([IDS, IDS[1:]], **fields)
    expected = [IDS + output.token_ids for output in random_llm.generate(IDS, beams()).outputs]
    assert output_ids[0, :, : len(IDS) + 8].tolist() == expected
    *_, last = runner.generate([IDS, IDS[1:]], streaming=True, **fields)
    assert np.array_equal(last, output_ids)


def test_the_run_command(scripted_engine, trtstack):
    flags = ["--num_beams", 3, "--length_penalty", 1.0, "--early_stopping", 2, "--threads", 1]
    status, out, _ = trtstack("run", scripted_engine, PROMPT, "--raw", "--max-tokens", 3, *flags)
    assert (status, out) == (0, "abc\n")
