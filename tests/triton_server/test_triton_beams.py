"""Beam search, as NVIDIA's clients ask for it."""

import pytest
from tritonclient.utils import InferenceServerException

from api.scripted_model import PROMPT, PROMPT_IDS, TEXT
from triton_server.test_triton_clients import PROMPTS, TOKEN_CLIENT, ask_as_the_text_client
from trtstack import LLM, SamplingParams


@pytest.mark.parametrize("streaming", [False, True])
def test_the_token_client_gets_all_beams_in_one_response(triton, scripted_engine, streaming):
    options = {"early_stopping": False, "no_repeat_ngram_size": 2}
    params = SamplingParams(use_beam_search=True, n=3, max_tokens=4, length_penalty=0.5, **options)
    params.ignore_eos = True
    with LLM(scripted_engine, num_threads=1) as llm:
        expected = llm.generate(PROMPT_IDS, params).outputs
    fields = TOKEN_CLIENT | options | {"beam_width": 3, "len_penalty": 0.5, "end_id": -1}
    fields |= {"streaming": streaming, "exclude_input_in_output": True, "return_log_probs": True}
    for model in ("tensorrt_llm", "all_tensorrt_llm"):
        [result] = triton.infer(model, **fields)
        assert result.as_numpy("output_ids").tolist() == [[beam.token_ids for beam in expected]]
        assert result.as_numpy("sequence_length").tolist() == [[4] * 3]
        totals = [beam.cumulative_logprob for beam in expected]
        assert result.as_numpy("cum_log_probs").tolist() == [totals]


@pytest.mark.parametrize("stream", [False, True])
def test_the_text_client_gets_a_response_for_each_row(triton, stream):
    texts = ask_as_the_text_client(
        triton, "ensemble", PROMPTS, ["batch_index"], stream=stream, beam_width=2, end_id=-1
    )
    assert texts == [("" if stream else prompt) + "abc" for prompt in PROMPTS]


def test_text_with_a_stop_word(triton):
    fields = {"beam_width": 3, "num_return_sequences": 2, "early_stopping": False}
    reply = triton.generate(text_input=PROMPT, max_tokens=90, stop_words="hello", **fields).json()
    best, other = reply["text_output"]
    assert best == PROMPT + TEXT[: TEXT.index("hello") + 5] != other


def test_rows_with_and_without_beams_are_refused(triton):
    rows = {"text_input": PROMPTS[:2], "max_tokens": [1, 1], "beam_width": [1, 2]}
    with triton.stream() as stream, pytest.raises(InferenceServerException, match="or none"):
        stream.send_rows("ensemble", rows)
        stream.responses()
