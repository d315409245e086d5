"""What `LLM` generates, where it stops, and what it refuses."""

import math

import numpy as np
import pytest

from api.scripted_model import (
    END_OF_TURN_ID,
    NAN_ID,
    PADDING_ID,
    PROMPT,
    PROMPT_IDS,
    SCRIPT,
    TEXT,
    token_id,
)
from support.checkpoints import SMOLLM2
from trtstack import LLM, RequestError, SamplingParams


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 100, **fields})


def complete(llm, params, prompt=PROMPT):
    """Also checks that a stream of the same request adds up to the same output."""
    [whole] = llm.generate(prompt, params)[0].outputs
    pieces = [delta.outputs[0] for delta in llm.stream(prompt, params)]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [entry for piece in pieces for entry in piece.logprobs or ()] == (whole.logprobs or [])
    assert [piece.finish_reason for piece in pieces[:-1]] == [None] * (len(pieces) - 1)
    assert pieces[-1].finish_reason == whole.finish_reason
    assert pieces[-1].cumulative_logprob == whole.cumulative_logprob
    return whole


def test_it_stops_at_the_generation_configs_end_of_turn(llm):
    output = complete(llm, greedy())
    assert (output.text, output.token_ids) == (TEXT, SCRIPT)
    assert (output.finish_reason, output.stop_reason) == ("stop", None)
    assert PADDING_ID in output.token_ids


def test_it_stops_at_the_tokenizers_eos_too(llm):
    output = complete(llm, greedy(logit_bias={token_id("</s>"): 100}))
    assert (output.text, output.finish_reason, len(output.token_ids)) == ("", "stop", 1)


def test_the_default_length_is_16(llm):
    [result] = llm.generate(PROMPT, SamplingParams(temperature=0))
    assert (result.prompt, result.prompt_token_ids, result.finished) == (PROMPT, PROMPT_IDS, True)
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == (TEXT[:16], "length")


def test_ignore_eos_runs_to_the_limit_but_keeps_the_users_stop_ids(llm):
    assert len(complete(llm, greedy(ignore_eos=True, max_tokens=200)).token_ids) == 200
    output = complete(llm, greedy(ignore_eos=True, stop_token_ids=[SCRIPT[2]]))
    assert (output.text, output.token_ids, output.stop_reason) == ("ab", SCRIPT[:3], SCRIPT[2])


@pytest.mark.parametrize(
    ("stop", "text", "last_piece"),
    [
        ("hijklmn", "abcdefg", "n"),
        ("a", "", "a"),
        ("z hel", TEXT[:25], "▁hello"),
        ("ell", TEXT[:28], "▁hello"),
        ("聪", TEXT[:32], "<0xAA>"),
    ],
)
def test_a_stop_string_matches_whatever_the_token_boundaries(llm, stop, text, last_piece):
    output = complete(llm, greedy(stop=["never", stop], logprobs=0))
    assert (output.text, output.finish_reason, output.stop_reason) == (text, "stop", stop)
    assert output.token_ids == SCRIPT[: SCRIPT.index(token_id(last_piece)) + 1]
    assert len(output.logprobs) == len(output.token_ids)
    assert complete(llm, greedy(stop=stop, include_stop_str_in_output=True)).text == text + stop


def test_text_that_only_began_like_a_stop_string_is_released(llm):
    assert complete(llm, greedy(stop=["defX", "world.!", "cat"])).text == TEXT
    assert complete(llm, greedy(stop="defg", max_tokens=6)).text == "abcdef"


def test_min_tokens_outlasts_every_kind_of_stop(llm):
    assert complete(llm, greedy(stop="abc", min_tokens=2)).text == ""
    assert complete(llm, greedy(stop="abc", min_tokens=3)).text == TEXT
    eager = {"logit_bias": {END_OF_TURN_ID: 100}, "min_tokens": 5}
    assert complete(llm, greedy(**eager)).token_ids == [*SCRIPT[:5], END_OF_TURN_ID]
    assert complete(llm, greedy(**eager, max_tokens=5)).token_ids == SCRIPT[:5]


def test_text_options(llm):
    kept = TEXT.replace("聪", "聪<s>")
    assert complete(llm, greedy(skip_special_tokens=False)).text == kept
    params = greedy(skip_special_tokens=False, include_stop_str_in_output=True)
    assert complete(llm, params).text == kept + "<unk>"
    assert complete(llm, greedy(detokenize=False)).text == ""
    assert complete(llm, greedy(max_tokens=1), "xyz").text == " hello"
    assert complete(llm, greedy(max_tokens=2), "xyz").text == " hello\ufffd"


def test_a_bad_word_is_banned_after_a_space(llm):
    assert "hello" not in complete(llm, greedy(bad_words=["hello"])).text


def test_logprobs_are_the_models_own(llm):
    forced = token_id("q")
    params = greedy(max_tokens=1, logprobs=1, prompt_logprobs=0, logit_bias={forced: 100})
    [result] = llm.generate(SCRIPT[:3], params)
    [position] = result.outputs[0].logprobs
    assert [(e.decoded_token, e.rank) for e in position.values()] == [("q", None), ("d", 1)]
    assert position[forced].logprob == pytest.approx(-16, abs=0.01)  # sqrt(hidden_size) below
    assert result.outputs[0].cumulative_logprob == position[forced].logprob
    first, *rest = result.prompt_logprobs
    assert first is None and [list(entry) for entry in rest] == [[SCRIPT[1]], [SCRIPT[2]]]
    assert math.exp(rest[0][SCRIPT[1]].logprob) == pytest.approx(1, abs=1e-3)
    assert llm.generate([1], params)[0].prompt_logprobs == [None]


def test_which_tokens_each_penalty_counts(llm):
    def continuation(**penalty):
        params = greedy(max_tokens=3, logit_bias={token_id("."): 1}, **penalty)
        return complete(llm, params, [*SCRIPT[:3], 1, SCRIPT[0]]).text

    assert continuation() == continuation(presence_penalty=20, frequency_penalty=20) == "bcd"
    assert continuation(repetition_penalty=100).startswith(".")

    def repeats(**penalty):
        params = greedy(max_tokens=20, logit_bias={token_id("."): 25}, ignore_eos=True, **penalty)
        return complete(llm, params).token_ids[:8].count(token_id("."))

    assert repeats() == repeats(presence_penalty=2) == 8
    assert repeats(presence_penalty=20) < repeats(frequency_penalty=2) < 8


def test_a_seed_fixes_the_output_among_unseeded_neighbours(random_llm):
    seeded, unseeded = SamplingParams(temperature=0.8, seed=5), SamplingParams(temperature=0.8)
    alone = complete(random_llm, seeded, [1, 2]).token_ids
    results = random_llm.generate([[1, 2]] * 4, [unseeded, seeded, unseeded, unseeded])
    outputs = [tuple(result.outputs[0].token_ids) for result in results]
    assert list(outputs[1]) == alone
    assert len(set(outputs)) == 4


def test_each_of_n_sequences_stops_by_itself(llm):
    params = SamplingParams(n=6, seed=0, temperature=2, max_tokens=60, stop="f", logprobs=0)
    outputs = llm.generate(PROMPT, params)[0].outputs
    assert [output.index for output in outputs] == list(range(6))
    assert len({len(output.token_ids) for output in outputs}) > 1
    deltas = list(llm.stream(PROMPT, params))
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    params.n = 1
    for output in outputs:
        params.seed = output.index
        streamed = [d.outputs[0].text for d in deltas if d.outputs[0].index == output.index]
        assert "".join(streamed) == output.text == complete(llm, params).text


def test_every_form_of_prompt(llm):
    forms = [PROMPT, PROMPT_IDS, np.array(PROMPT_IDS), {"prompt": PROMPT}]
    forms.append({"prompt_token_ids": tuple(PROMPT_IDS)})
    singly = [result for form in forms for result in llm.generate(form)]
    batched = llm.generate(iter(forms)) + llm.generate(np.array([PROMPT_IDS] * 2))
    assert [result.prompt_token_ids for result in singly + batched] == [PROMPT_IDS] * 12
    assert llm.generate([]) == []


@pytest.mark.real_model
def test_empty_text_is_a_prompt_only_where_it_gets_a_bos(llm, engine_for):
    assert complete(llm, greedy(), "").text == "world."
    with LLM(engine_for(SMOLLM2, qformat="int4"), num_threads=1) as no_bos:
        with pytest.raises(RequestError, match=r"prompt 0: .*empty"):
            no_bos.generate([""])
        assert no_bos.generate("Hello", greedy(max_tokens=1))[0].finished


def test_chat(llm):
    conversation = [{"role": "user", "content": "xyz"}]
    [result] = llm.chat(conversation, greedy())
    assert (result.prompt, result.outputs[0].text) == ("<s>user:xyz", TEXT[26:])
    assert result.prompt_token_ids.count(token_id("<s>")) == 1
    assert len(llm.chat([conversation] * 3, chat_template="{{ messages[0].content }}")) == 3
    with pytest.raises(RequestError, match="conversation 1: message 0 must be a dict"):
        llm.chat([conversation, ["hello"]])


def test_cached_tokens_are_reported_and_salted(llm):
    def cached(prompt, **options):
        return llm.generate(prompt, **options)[0].num_cached_tokens

    prompt = [5] * 40
    assert [cached(prompt), cached(prompt), cached(prompt, cache_salt="a")] == [0, 32, 0]
    salted = [{"prompt_token_ids": prompt, "cache_salt": salt} for salt in "ab"]
    assert list(map(cached, salted)) == [32, 0]


def test_a_lower_priority_value_runs_first(scripted_engine):
    with LLM(scripted_engine, num_threads=1, max_batch_size=1) as llm:
        llm.generate([[5] * 3, [6] * 4, [7] * 5], greedy(max_tokens=1), priority=[1000, -1, 999])
        llm.generate([8])
        prefills = [stats.inflight_batching_stats.num_ctx_tokens for stats in llm.get_stats()]
    assert prefills[:3] == [4, 5, 3]


def test_one_context_limit_is_advertised_and_enforced(scripted_engine):
    with LLM(scripted_engine, num_threads=1, max_seq_len=50) as llm:
        assert llm.limits.max_seq_len == 50
        for max_tokens in (None, 10**12):
            output = complete(llm, greedy(max_tokens=max_tokens), [5] * 40)
            assert (len(output.token_ids), output.finish_reason) == (10, "length")
        with pytest.raises(RequestError, match=r"60 tokens.* 50"):
            list(llm.stream([5] * 60))


@pytest.mark.parametrize(
    ("prompt", "fields", "complaint"),
    [
        ([], {}, "empty"),
        ([1, 320], {}, "token id 320"),
        ([1 << 70], {}, "outside the vocabulary"),
        ([1.5], {}, "must hold token ids"),
        (None, {}, "text or token ids"),
        (b"bytes", {}, "text or token ids"),
        ("\ud800", {}, "not valid Unicode"),
        ({"prompt": "a", "multi_modal_data": 1}, {}, "multi_modal_data"),
        ("a", {"logit_bias": {999: 1}}, "logit_bias.*999"),
        ("a", {"stop_token_ids": [999]}, "stop_token_ids.*999"),
        ("a", {"logprobs": 1000}, "between 0 and 64"),
        ([NAN_ID], {}, "NaN"),
    ],
)
def test_a_bad_prompt_in_a_batch_is_named(llm, prompt, fields, complaint):
    with pytest.raises(RequestError, match=f"^prompt 1: .*{complaint}"):
        llm.generate([PROMPT, prompt], [greedy(), greedy(**fields)])
    assert complete(llm, greedy()).text == TEXT


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": [""]},
        {"stop": ""},
        {"stop": "x", "detokenize": False},
        {"bad_words": "word"},
        {"n": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"temperature": -1},
        {"top_p": 0},
        {"top_k": -2},
        {"seed": 0.5},
        {"repetition_penalty": 0},
        {"logprobs": -1},
    ],
    ids=str,
)
def test_bad_parameters_are_refused_when_made_or_when_used(llm, fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        SamplingParams(**fields)
    params = SamplingParams()
    for name, value in fields.items():
        setattr(params, name, value)
    with pytest.raises(RequestError, match=next(iter(fields))):
        llm.generate(PROMPT, params)


def test_an_engine_without_a_tokenizer_serves_ids(random_llm):
    output = complete(random_llm, greedy(max_tokens=5, logprobs=1), [1, 2, 3])
    assert (output.text, len(output.token_ids)) == ("", 5)
    for needs_text in (
        lambda: random_llm.generate("text"),
        lambda: random_llm.generate([1], SamplingParams(stop="x")),
        lambda: random_llm.generate([1], SamplingParams(bad_words=["x"])),
        lambda: random_llm.chat([{"role": "user", "content": "text"}]),
    ):
        with pytest.raises(RequestError, match="token ids only"):
            needs_text()
