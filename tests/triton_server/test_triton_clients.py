"""What each of NVIDIA's sample clients sends, by the call that it uses, and what it reads."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from api.scripted_model import ENDLESS, PROMPT, PROMPT_IDS, SCRIPT, TEXT
from triton_server.tritonserver import one_row, text_of

PROMPTS = [PROMPT, "the mat", "the"]
# end_to_end_grpc_client.py always uses a stream, and names its outputs.
TEXT_CLIENT = {"max_tokens": 3, "stream": False, "beam_width": 1, "temperature": 1}
TEXT_CLIENT |= {"exclude_input_in_output": False}
# inflight_batcher_llm_client.py makes a unary call, unless it streams or wants several sequences.
TOKEN_CLIENT = {"input_ids": PROMPT_IDS, "input_lengths": len(PROMPT_IDS), "request_output_len": 4}
TOKEN_CLIENT |= {"beam_width": 1, "temperature": 1, "streaming": False, "end_id": 2, "pad_id": 2}
TOKEN_CLIENT |= {"runtime_top_k": 1, "runtime_top_p": 0}


def ask_as_the_text_client(triton, model, prompts, indices, **fields):
    """Both clients read only the first sequence of each response."""
    rows = {name: [value] * len(prompts) for name, value in (TEXT_CLIENT | fields).items()}
    with triton.stream() as stream:
        stream.send_rows(model, rows | {"text_input": prompts}, outputs=["text_output", *indices])
        results = stream.responses()
    texts = {}
    for result in results:
        place = tuple(result.as_numpy(index)[0][0] for index in indices)
        texts[place] = texts.get(place, "") + text_of([result])
    return [texts[place] for place in sorted(texts)]


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_text_client_gets_every_answer(triton, model, stream):
    def ask(prompts, *indices, **fields):
        return ask_as_the_text_client(triton, model, prompts, indices, stream=stream, **fields)

    answers = [("" if stream else prompt) + "abc" for prompt in PROMPTS]
    assert ask(PROMPTS, "batch_index") == answers
    assert ask(PROMPTS[:1], "sequence_index", num_return_sequences=2) == answers[:1] * 2
    both = ask(PROMPTS, "batch_index", "sequence_index", num_return_sequences=2)
    assert both[::2] == both[1::2] == answers


def test_the_token_client_gets_every_answer(triton):
    expected = [[PROMPT_IDS + SCRIPT[:4]]]
    assert triton.unary("tensorrt_llm", **TOKEN_CLIENT).as_numpy("output_ids").tolist() == expected
    results = triton.infer("all_tensorrt_llm", **TOKEN_CLIENT, num_return_sequences=2)
    assert sorted(result.as_numpy("sequence_index").item() for result in results) == [0, 1]
    assert [result.as_numpy("output_ids").tolist() for result in results] == [expected] * 2


def test_a_model_that_cannot_send_every_answer_says_so(triton):
    for streaming in (False, True):
        fields = TOKEN_CLIENT | {"num_return_sequences": 2, "streaming": streaming}
        with pytest.raises(InferenceServerException, match="with --decoupled"):
            triton.infer("tensorrt_llm", **fields)
    with pytest.raises(InferenceServerException, match="with --decoupled"):
        ask_as_the_text_client(triton, "unary_ensemble", PROMPTS, ["batch_index"])


def test_a_response_for_each_sequence_where_asked(triton):
    model, rows = "all_ensemble", {"text_input": PROMPTS, "max_tokens": [1] * 3}
    config = triton.http.get(f"/v2/models/{model}/config").json()
    config["parameters"]["response_per_sequence"] = {"string_value": "true"}
    with triton.stream() as stream:
        stream.client.load_model(model, config=json.dumps(config))
        stream.send_rows(model, rows)
        assert sorted(text_of([r]) for r in stream.responses()) == sorted(p + "a" for p in PROMPTS)


def infer_over_http(triton, model, **arrays):
    """Arrays go in and come out with their own shapes."""
    types = {"i": "INT32", "f": "FP32", "U": "BYTES"}
    inputs = [
        {"name": name, "shape": a.shape, "datatype": types[a.dtype.kind], "data": a.tolist()}
        for name, a in zip(arrays, map(np.array, arrays.values()), strict=True)
    ]
    reply = triton.http.post(f"/v2/models/{model}/infer", json={"inputs": inputs}).json()
    assert "error" not in reply, reply
    return {o["name"]: np.reshape(o["data"], o["shape"]) for o in reply["outputs"]}


@pytest.mark.parametrize("length", [5, 90])
def test_the_three_steps_give_the_ensembles_answer(triton, length):
    """As end_to_end_test.py chains them. This model ends at an id that is not its tokenizer's."""
    asked = {"QUERY": [[PROMPT]], "REQUEST_OUTPUT_LEN": [[length]]}
    tokens = infer_over_http(
        triton, "preprocessing", **asked, BAD_WORDS_DICT=[[""]], STOP_WORDS_DICT=[[""]]
    )
    generated = infer_over_http(
        triton,
        "tensorrt_llm",
        input_ids=tokens["INPUT_ID"],
        decoder_input_ids=tokens["DECODER_INPUT_ID"],
        input_lengths=tokens["REQUEST_INPUT_LEN"],
        request_output_len=tokens["REQUEST_OUTPUT_LEN"],
        end_id=tokens["OUT_END_ID"],
        pad_id=tokens["OUT_PAD_ID"],
    )
    ids = {"TOKENS_BATCH": generated["output_ids"], "SEQUENCE_LENGTH": generated["sequence_length"]}
    [text] = infer_over_http(triton, "postprocessing", **ids)["OUTPUT"]
    whole = infer_over_http(triton, "unary_ensemble", text_input=[[PROMPT]], max_tokens=[[length]])
    assert text == PROMPT + whole["text_output"][0] == PROMPT + TEXT[:length]


def test_preprocessing_pads_a_batch_and_spells_its_words(triton):
    rows = {"QUERY": [[PROMPT], ["the"]], "REQUEST_OUTPUT_LEN": [[9], [9]], "PAD_ID": [[7], [7]]}
    words = {"STOP_WORDS_DICT": [["hello"], [""]], "EMBEDDING_BIAS_WORDS": [["hello"], ["world"]]}
    tokens = infer_over_http(
        triton, "preprocessing", **rows, **words, EMBEDDING_BIAS_WEIGHTS=[[100.0], [100.0]]
    )
    assert tokens["INPUT_ID"].tolist() == [PROMPT_IDS, [*PROMPT_IDS[:-1], 7]]
    generated = infer_over_http(
        triton,
        "tensorrt_llm",
        input_ids=tokens["INPUT_ID"],
        input_lengths=tokens["REQUEST_INPUT_LEN"],
        request_output_len=tokens["REQUEST_OUTPUT_LEN"],
        stop_words_list=tokens["STOP_WORDS_IDS"],
        bad_words_list=tokens["BAD_WORDS_IDS"],
        embedding_bias=tokens["EMBEDDING_BIAS"],
    )
    ids = {"TOKENS_BATCH": generated["output_ids"], "SEQUENCE_LENGTH": generated["sequence_length"]}
    texts = infer_over_http(triton, "postprocessing", **ids)["OUTPUT"].tolist()
    assert texts == [PROMPT + " hello", "the" + " world" * 9]


def test_the_llm_apis_form(triton):
    for name in ("max_tokens", "sampling_param_max_tokens"):
        answer = triton.generate("tensorrt_llm", text_input=PROMPT, **{name: 3}).json()
        assert answer["text_output"] == PROMPT + "abc"
    counted = triton.generate("tensorrt_llm", text_input=PROMPT, return_num_output_tokens=True)
    assert counted.json()["num_output_tokens"] == 32
    answers = infer_over_http(
        triton, "tensorrt_llm", text_input=PROMPTS, sampling_param_max_tokens=[2]
    )
    assert answers["text_output"].tolist() == [prompt + "ab" for prompt in PROMPTS]

    flags = ["return_finish_reason", "return_stop_reason", "return_cumulative_logprob"]
    flags += ["sampling_param_exclude_input_from_output", "sampling_param_return_perf_metrics"]
    fields = {"text_input": PROMPT, "sampling_param_stop": ["de"], **dict.fromkeys(flags, True)}
    answer = triton.generate("tensorrt_llm", **fields).json()
    said = [answer[name] for name in ("text_output", "finish_reason", "stop_reason")]
    assert said == ["abc", "stop", "de"] and -1 < answer["cumulative_logprob"] < 0
    assert answer["kv_cache_reused_block"] == 0 and "output_log_probs" not in answer


def test_the_llm_apis_stream_is_cumulative_and_can_be_stopped(triton):
    model, fields = "all_tensorrt_llm", {"text_input": PROMPT, "streaming": True}
    assert {tuple(i.shape()) for i in triton.inputs(model, one_row(fields))} == {(1,)}
    results = triton.infer(model, **fields, sampling_param_max_tokens=3)
    assert [text_of([result]) for result in results] == ["a", "ab", "abc"]
    with triton.stream() as stream:
        stream.send(model, "mine", **fields, max_tokens=ENDLESS, end_id=-1, return_finish_reason=1)
        stream.next()
        assert triton.generate(model, id="mine", text_input="", stop=True).is_success
        assert stream.responses()[-1].as_numpy("finish_reason").tolist() == [b"cancelled"]
