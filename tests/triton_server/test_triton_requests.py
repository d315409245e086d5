"""What TensorRT-LLM's clients send, and what they expect back."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from api.scripted_model import END_OF_TURN_ID, NAN_ID, PROMPT, PROMPT_IDS, SCRIPT, TEXT, token_id
from triton_server.tritonserver import text_of
from trtstack import LLM, SamplingParams

TEXT_MODELS = ["ensemble", "tensorrt_llm_bls"]
ASK = {"text_input": PROMPT, "max_tokens": 90}
RAW = {"input_ids": PROMPT_IDS, "input_lengths": len(PROMPT_IDS), "request_output_len": 5}


@pytest.mark.parametrize("model", TEXT_MODELS)
def test_a_plain_answer_repeats_the_prompt_and_ends_at_eos(triton, model):
    answer = triton.generate(model, **ASK, stop_words="", bad_words="").json()
    assert answer["text_output"] == PROMPT + TEXT
    [only] = triton.infer(model, **ASK, exclude_input_in_output=True)
    assert text_of([only]) == TEXT


@pytest.mark.parametrize("model", TEXT_MODELS)
def test_streams_keep_spaces_and_whole_characters(triton, model):
    results = triton.infer(model, **ASK, stream=True)
    assert len(results) == len(SCRIPT) and text_of(results) == TEXT
    reply = triton.http.post(f"/v2/models/{model}/generate_stream", json=ASK | {"stream": True})
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: ")]
    assert "".join(event["text_output"] for event in events) == TEXT


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_word_matches_across_tokens_and_stays(triton, stream):
    fields = {"stop_words": ["nothing", "yz hel"], "exclude_input_in_output": True}
    results = triton.infer("ensemble", **ASK, **fields, stream=stream)
    assert text_of(results) == TEXT[: TEXT.index("lo")]


def test_end_id_bad_words_and_bias(triton):
    def answer(**fields):
        return triton.generate(**ASK, exclude_input_in_output=True, **fields).json()["text_output"]

    assert answer(end_id=token_id("d")) == "abc"
    assert "hello" not in answer(bad_words=["hello"])
    assert answer(embedding_bias_words=["world"], embedding_bias_weights=[100.0]) == " world" * 90


def test_token_ids_in_and_out(triton):
    [result] = triton.infer("tensorrt_llm", **RAW)
    assert result.as_numpy("output_ids").tolist() == [[PROMPT_IDS + SCRIPT[:5]]]
    assert result.as_numpy("sequence_length").tolist() == [[len(PROMPT_IDS) + 5]]
    results = triton.infer("all_tensorrt_llm", **RAW, streaming=True)
    assert [r.as_numpy("output_ids").tolist() for r in results] == [[[[t]]] for t in SCRIPT[:5]]
    [whole] = triton.infer("tensorrt_llm", **RAW, streaming=True)  # it is not decoupled
    assert whole.as_numpy("output_ids").tolist() == [[SCRIPT[:5]]]


def test_token_ids_end_only_where_asked(triton):
    def answer(**fields):
        request = RAW | {"request_output_len": 40, "exclude_input_in_output": True}
        [result] = triton.infer("tensorrt_llm", **request, **fields)
        return result.as_numpy("output_ids")[0, 0].tolist()

    assert len(answer()) == len(answer(end_id=-1)) == 40
    assert answer(end_id=END_OF_TURN_ID) == SCRIPT[:-1]
    assert answer(stop_words_list=[[SCRIPT[9], *SCRIPT[2:4]], [1, 3, -1]]) == SCRIPT[:4]
    assert SCRIPT[2] not in answer(bad_words_list=[[SCRIPT[2]], [1]])


def test_old_and_new_spellings_sample_as_the_python_api_does(triton, scripted_engine):
    with LLM(scripted_engine, num_threads=1) as llm:
        params = SamplingParams(max_tokens=12, temperature=4, top_k=50, seed=7, ignore_eos=True)
        expected = llm.generate(PROMPT_IDS, params)[0].outputs[0].token_ids
    assert expected != SCRIPT[:12]
    request = RAW | {"request_output_len": 12, "temperature": 4, "runtime_top_k": 50}
    neutral = {"beam_width": 1, "len_penalty": 1.0, "runtime_top_p": 0.0, "pad_id": 2}
    for names in ({"seed": 7, "min_tokens": 1}, {"random_seed": 7, "min_length": 1}):
        [result] = triton.infer("tensorrt_llm", **request, **neutral, **names)
        assert result.as_numpy("output_ids").tolist() == [[PROMPT_IDS + expected]]


def test_a_lone_temperature_samples_unless_it_is_one(triton):
    def answer(**fields):
        request = RAW | {"request_output_len": 30, "seed": 3, "exclude_input_in_output": True}
        [result] = triton.infer("tensorrt_llm", **request, **fields)
        return result.as_numpy("output_ids")[0, 0].tolist()

    none = {"runtime_top_k": 0, "runtime_top_p": 0}
    assert answer(temperature=9, **none) == answer(temperature=9, runtime_top_p=1) != SCRIPT[:30]
    flat = {"embedding_bias": np.where(np.isin(range(320), SCRIPT), -6, 0)}  # so that chance shows
    assert answer(temperature=1, **none, **flat) == SCRIPT[:30]
    assert answer(temperature=1, runtime_top_p=1, **flat) != SCRIPT[:30]


def test_a_stop_word_may_be_a_special_token(triton):
    answer = triton.generate(**ASK, stop_words=["<s>"], exclude_input_in_output=True).json()
    assert answer["text_output"] == TEXT.replace(" world.", "<s>")


def test_a_dense_bias_and_a_large_batch_are_prepared_aside(triton):
    bias = np.eye(320)[SCRIPT[5:25]] * 100
    rows = {name: [value] * len(bias) for name, value in RAW.items()}
    with triton.stream() as stream:
        stream.send_rows("tensorrt_llm", rows | {"embedding_bias": bias})
        [result] = stream.responses()
    assert result.as_numpy("output_ids")[:, 0, -1].tolist() == SCRIPT[5:25]


def test_a_salt_keeps_a_tenants_prompts_apart(triton):
    ask = {"text_input": "secret " * 60, "max_tokens": 1, "return_perf_metrics": True}
    reused = [triton.generate(**ask, cache_salt=s).json()["kv_cache_reused_blocks"] for s in "aab"]
    assert reused[0] == reused[2] == 0 < reused[1]


def test_optional_outputs(triton):
    wanted = ["log_probs", "context_logits", "generation_logits", "perf_metrics"]
    flags = {f"return_{name}": True for name in [*wanted, "num_input_tokens", "num_output_tokens"]}
    [result] = triton.infer("ensemble", **ASK, stop_words=["cd"], **flags)
    logits, log_probs = result.as_numpy("generation_logits"), result.as_numpy("output_log_probs")
    assert logits.shape == (1, 1, 4, 320) and log_probs.shape == (1, 1, 4)
    assert logits[0, 0].argmax(-1).tolist() == SCRIPT[:4]
    expected = logits.max(-1) - np.log(np.exp(logits.astype(float)).sum(-1))
    np.testing.assert_allclose(log_probs, expected, atol=1e-5)
    np.testing.assert_allclose(result.as_numpy("cum_log_probs"), log_probs.sum(-1), atol=1e-6)
    assert result.as_numpy("context_logits").shape == (1, len(PROMPT_IDS), 320)
    assert result.as_numpy("num_input_tokens").tolist() == [[len(PROMPT_IDS)]]
    assert result.as_numpy("num_output_tokens").tolist() == [[4]]
    assert 0 < result.as_numpy("arrival_time_ns") <= result.as_numpy("first_token_time_ns")
    for name in ("acceptance_rate", "total_accepted_draft_tokens", "total_draft_tokens"):
        assert result.as_numpy(name).tolist() == [[0]]


def test_every_name_shares_one_kv_cache(triton):
    ask = {"text_input": "shared " * 60, "max_tokens": 1, "return_kv_cache_reuse_stats": True}
    cold, warm = (triton.generate(model, **ask).json() for model in TEXT_MODELS)
    assert cold["kv_cache_reused_blocks"] <= 1 < warm["kv_cache_reused_blocks"]


def test_a_plain_batch_of_several_sequences_gets_one_response(triton):
    rows = {
        "input_ids": [SCRIPT[:3], [SCRIPT[5], 0, 0]],
        "input_lengths": [3, 1],
        "request_output_len": [2, 2],
        "num_return_sequences": [2, 2],
        "return_context_logits": [True, True],
    }
    with triton.stream() as stream:
        stream.send_rows("tensorrt_llm", rows)
        [result] = stream.responses()
        stream.send_rows("all_tensorrt_llm", rows | {"streaming": [True]})
        pieces = stream.responses()
    assert result.as_numpy("output_ids").tolist() == [
        [SCRIPT[:5]] * 2,
        [[*SCRIPT[5:8], -1, -1]] * 2,
    ]
    assert result.as_numpy("sequence_length").tolist() == [[5, 5], [3, 3]]
    assert result.as_numpy("context_logits").shape == (2, 3, 320)
    places = [
        (p.as_numpy("batch_index").item(), p.as_numpy("sequence_index").item()) for p in pieces
    ]
    assert sorted(places) == sorted([(0, 0), (0, 1), (1, 0), (1, 1)] * 2)


def test_http_gets_several_sequences_in_one_response(triton):
    answer = triton.generate(text_input=PROMPT, max_tokens=3, num_return_sequences=2).json()
    assert answer["text_output"] == [PROMPT + "abc"] * 2
    answer = triton.generate("all_tensorrt_llm", **RAW, num_return_sequences=2).json()
    assert answer["output_ids"] == (PROMPT_IDS + SCRIPT[:5]) * 2


def test_rows_that_disagree_are_refused(triton):
    rows = {"input_ids": [[1], [2], [3]], "request_output_len": [1, 1]}
    with triton.stream() as stream:
        stream.send_rows("tensorrt_llm", rows)
        with pytest.raises(InferenceServerException, match="has 2 rows, but the request has 3"):
            stream.next()
        stream.send_rows("unary_tensorrt_llm", {"input_ids": [[1]] * 4})
        with pytest.raises(InferenceServerException, match="a request has 1 to 3"):
            stream.next()


def test_every_neutral_value_is_accepted(triton):
    zero = ["beam_search_diversity_rate", "no_repeat_ngram_size", "prompt_vocab_size", "min_p"]
    zero += ["min_length", "presence_penalty", "frequency_penalty", "prompt_ignore_length"]
    one = ["early_stopping", "beam_width", "num_return_sequences", "repetition_penalty"]
    shared = dict.fromkeys(zero, 0) | dict.fromkeys(one, 1) | {"pad_id": -1, "cache_salt": ""}
    shared |= {"guided_decoding_guide_type": "", "stop_words": [""], "lora_weights": [[]]}
    text = {"length_penalty": 1, "top_k": -1, "decoder_text_input": "", "num_draft_tokens": 0}
    text |= {"use_draft_logits": False, "prompt_table_extra_id": 0, "temperature": 0}
    assert text_of(triton.infer("tensorrt_llm_bls", **ASK, **shared, **text)) == PROMPT + TEXT
    raw = {"runtime_top_p_decay": 1, "runtime_top_p_min": 1e-6, "runtime_top_p_reset_ids": -1}
    raw |= {"len_penalty": 0, "draft_input_ids": [], "stop_words_list": [[], []], "stop": False}
    raw |= {"lookahead_window_size": 4, "retention_decode_priority": 35, "embedding_bias": []}
    result = triton.unary("tensorrt_llm", **RAW, **shared, **raw)
    assert result.as_numpy("output_ids").tolist() == [[PROMPT_IDS + SCRIPT[:5]]]


def test_guided_decoding(triton):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[x-z]{4}"}
    answer = triton.generate(**ASK, **guide, exclude_input_in_output=True).json()
    assert re.fullmatch("[x-z]{4}", answer["text_output"])


@pytest.mark.parametrize(
    ("model", "fields", "cause"),
    [
        ("ensemble", ASK | {"max_tokens": 0}, "max_tokens"),
        ("ensemble", ASK | {"text_input": b"caf\xe9"}, "text_input is not UTF-8"),
        ("ensemble", ASK | {"text_input": "a1" * 1_000_000}, "65536"),
        ("ensemble", ASK | {"stop_words": ["a"] * 257}, "stop_words has 257 entries"),
        ("ensemble", ASK | {"bad_words": ["a" * 257]}, "bad_words has 257 characters"),
        ("ensemble", ASK | {"embedding_bias_words": ["a"] * 4097}, "4097 entries"),
        ("ensemble", ASK | {"num_return_sequences": 129}, "the limit is 128"),
        (
            "ensemble",
            ASK | {"max_tokens": 9999, "num_return_sequences": 99, "return_generation_logits": 1},
            "lower max_tokens",
        ),
        ("tensorrt_llm", RAW | {"embedding_bias": [0] * 321}, "embedding_bias has 321"),
        ("tensorrt_llm", RAW | {"bad_words_list": [[1] * 4097] * 2}, "4097 entries"),
        ("ensemble", ASK | {"top_p": 2}, "top_p"),
        ("ensemble", ASK | {"beam_width": 129}, "beam_width"),
        ("ensemble", ASK | {"length_penalty": 2}, "length_penalty"),
        ("ensemble", ASK | {"lora_task_id": 1}, "LoRA task 1 not found"),
        ("ensemble", ASK | {"beam_search_diversity_rate": 0.5}, "diversity_rate"),
        ("tensorrt_llm", RAW | {"draft_input_ids": [1]}, "draft_input_ids"),
        ("tensorrt_llm", RAW | {"decoder_input_ids": [1, 2]}, "decoder_input_ids"),
        ("tensorrt_llm", RAW | {"text_input": PROMPT}, "input_ids cannot go with text_input"),
        ("tensorrt_llm", RAW | {"stop_words": ["a"]}, "stop_words cannot go with input_ids"),
        ("tensorrt_llm", {"input_ids": [1]}, "request_output_len"),
        ("tensorrt_llm", ASK | {"sampling_param_best_of": 2}, "best_of"),
        ("postprocessing", {"TOKENS_BATCH": [[1]], "SEQUENCE_LENGTH": [2]}, "SEQUENCE_LENGTH"),
        ("postprocessing", {"TOKENS_BATCH": [[1]] * 129, "SEQUENCE_LENGTH": [1]}, "129"),
        ("preprocessing", {"QUERY": "a1" * 1_000_000, "REQUEST_OUTPUT_LEN": 1}, "65536"),
        ("trtstack_executor", {"unused": True}, "takes no requests"),
        ("ensemble", ASK | {"seed": 1, "random_seed": 2}, "both"),
        ("ensemble", ASK | {"guided_decoding_guide_type": "xml"}, "xml"),
        ("tensorrt_llm", RAW | {"input_ids": [999], "input_lengths": 1}, "999"),
        ("tensorrt_llm", RAW | {"input_ids": [NAN_ID], "input_lengths": 1}, "NaN"),
        ("tensorrt_llm", RAW | {"input_lengths": 99}, "input_lengths"),
        ("tensorrt_llm", RAW | {"stop_words_list": [[1, 2], [5, -1]]}, "stop_words_list"),
        ("tensorrt_llm", RAW | {"stop": True}, "needs the id"),
    ],
)
def test_a_bad_request_fails_alone(triton, model, fields, cause):
    with triton.stream() as neighbour:
        neighbour.send("ensemble", **ASK, stream=True)
        with pytest.raises(InferenceServerException, match=cause):
            triton.infer(model, **fields)
        assert text_of(neighbour.responses()) == TEXT


def test_the_example_client(triton):
    client = Path(__file__).parents[2] / "examples" / "triton" / "client.py"
    command = [sys.executable, client, PROMPT, "--address", triton.grpc_address]
    assert subprocess.check_output(command, text=True) == TEXT + "\n"
