"""Batching, cancellation and unloading."""

import shutil
import sys
from pathlib import Path

import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from api.scripted_model import ENDLESS, PROMPT, PROMPT_IDS, TEXT
from triton_server.tritonserver import running

ASK = {"text_input": PROMPT, "max_tokens": 90}
FOREVER = {"text_input": PROMPT, "max_tokens": ENDLESS, "end_id": -1}
RAW_FOREVER = {"input_ids": PROMPT_IDS, "input_lengths": 2, "request_output_len": ENDLESS}
STOP = {"input_ids": [0], "input_lengths": 1, "request_output_len": 0, "stop": True}


def assert_cancelled(triton, steps_before):
    triton.await_metric('"active"', 0)
    triton.await_metric('"used"', 0)
    assert triton.metric('"iteration_counter"') - (steps_before or 0) < ENDLESS


def test_all_names_batch_together_and_grpc_cancels_them(triton):
    steps = triton.metric('"iteration_counter"')
    with triton.stream() as stream:
        stream.send("ensemble", **FOREVER)
        stream.send("tensorrt_llm_bls", **FOREVER)
        stream.send("tensorrt_llm", **RAW_FOREVER)
        triton.await_metric('"scheduled"', 3)
        assert triton.metric('"used"') > 0
        stream.client.stop_stream(cancel_requests=True)
    assert_cancelled(triton, steps)


def test_requests_with_no_max_tokens_run_side_by_side(triton):
    """The pool holds eight whole contexts."""
    assert triton.generate(text_input=PROMPT).json()["text_output"] == PROMPT + TEXT
    steps = triton.metric('"iteration_counter"')
    with triton.stream() as stream:
        for _ in range(12):
            stream.send("ensemble", text_input=PROMPT, end_id=-1)
        triton.await_metric('"scheduled"', 12)
        stream.client.stop_stream(cancel_requests=True)
    assert_cancelled(triton, steps)


def test_a_dropped_http_stream_cancels(triton):
    steps = triton.metric('"iteration_counter"')
    url = "/v2/models/ensemble/generate_stream"
    with triton.http.stream("POST", url, json=FOREVER | {"stream": True}) as reply:
        lines = reply.iter_lines()
        assert next(lines).startswith("data: ")
        triton.await_metric('"active"', 1)
    assert_cancelled(triton, steps)


@pytest.mark.parametrize(
    ("model", "fields"), [("tensorrt_llm", RAW_FOREVER), ("ensemble", FOREVER)]
)
def test_the_stop_tensor_ends_the_request_with_its_id(triton, model, fields):
    steps = triton.metric('"iteration_counter"')
    with triton.stream() as stream:
        stream.send(model, "mine", **fields)
        stream.send("tensorrt_llm", "unknown", **STOP)
        stream.send("tensorrt_llm", "mine", **STOP, cache_salt="another tenant")
        assert not any(result.get_response().outputs for result in stream.responses(2))
        triton.await_metric('"active"', 1)
        stream.send("tensorrt_llm", "mine", **STOP)
        answered = [bool(result.get_response().outputs) for result in stream.responses(2)]
    assert sorted(answered) == [False, True]
    assert_cancelled(triton, steps)


@pytest.fixture(scope="module")
def unary(serve, scripted_engine, tmp_path_factory):
    awkward = shutil.copytree(
        scripted_engine, tmp_path_factory.mktemp("named") / 'a "b" \\n\n${é} }'
    )
    flags = ["--no-decoupled", "--no-copy-engine", "--exclude-input-in-output"]
    flags += ["--max-batch-size", 3, "--max-queue-size", 1]
    control = ["--model-control-mode=explicit", "--load-model=*"]
    with serve(awkward, *flags, "--kv-cache-tokens", 1 << 19, server_flags=control) as server:
        yield server
    assert server.process.returncode == 0, server.log.read_text()


def test_unary_clients_batch_in_flight(unary):
    with grpc.InferenceServerClient(unary.grpc_address) as client:

        def inputs(fields):
            return list(unary.inputs("ensemble", {name: [v] for name, v in fields.items()}))

        calls = [client.async_infer("ensemble", inputs(FOREVER), lambda **_: None) for _ in "ab"]
        unary.await_metric('"scheduled"', 2)
        assert client.infer("ensemble", inputs(ASK)).as_numpy("text_output")[0].decode() == TEXT
        for call in calls:
            call.cancel()
        assert_cancelled(unary, 0)
    assert "--no-decoupled" in unary.generate(**ASK, stream=True).json()["error"]


def test_a_full_queue_refuses_until_there_is_room(unary):
    with grpc.InferenceServerClient(unary.grpc_address) as client:
        inputs = list(unary.inputs("ensemble", {name: [v] for name, v in FOREVER.items()}))
        calls = [client.async_infer("ensemble", inputs, lambda **_: None) for _ in range(4)]
        unary.await_metric('"waiting"', 1)
        refusal = unary.generate("tensorrt_llm_bls", **ASK).json()
        for call in calls:
            call.cancel()
    assert "queue is full: 4 of 4" in refusal["error"]
    unary.await_metric('"waiting"', 0)
    assert_cancelled(unary, 0)
    assert unary.generate(**ASK).json()["text_output"] == TEXT


def test_unloading_ends_running_requests_and_loading_resumes(unary):
    with unary.stream() as stream:
        stream.send("ensemble", **FOREVER)
        unary.await_metric('"active"', 1)
        stream.client.unload_model("trtstack_executor")
        with pytest.raises(InferenceServerException, match="unloaded"):
            stream.next()
        assert "trtstack_executor is not loaded" in unary.generate(**ASK).json()["error"]
        stream.client.load_model("trtstack_executor")
    assert unary.generate(**ASK).json()["text_output"] == TEXT
    assert "Traceback" not in unary.log.read_text()


@pytest.mark.slow
def test_numpy_2_is_named_as_the_cause(trtstack, scripted_engine, tmp_path):
    """The Python that this environment was made from has NumPy 2."""
    outer = next(path for path in sys.path if list(Path(path).glob("numpy-2.*")))
    command = trtstack("triton", scripted_engine, "-o", tmp_path / "models")[1]
    code = tmp_path / "models" / "ensemble" / "1" / "model.py"
    code.write_text(f"import sys; sys.path.insert(0, {outer!r})\n{code.read_text()}")
    flags = ("--model-control-mode=explicit", "--load-model=ensemble")
    with pytest.raises(AssertionError, match="numpy<2"), running(command, tmp_path / "log", *flags):
        pass
