"""Repositories that 0.1.0 wrote still serve."""

import shlex
import sys
from pathlib import Path

import pytest

from api.scripted_model import ENDLESS, PROMPT, PROMPT_IDS, SCRIPT, TEXT
from triton_server.released import write_released_repository
from triton_server.tritonserver import running, text_of

pytestmark = pytest.mark.slow


@pytest.fixture
def command(scripted_engine, tmp_path):
    write_released_repository(scripted_engine, tmp_path / "models")
    addresses = [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    return shlex.join(["tritonserver", f"--model-repository={tmp_path / 'models'}", *addresses])


def test_it_answers_streams_and_cancels(command, tmp_path):
    ask = {"text_input": PROMPT, "max_tokens": 90}
    with running(command, tmp_path / "log") as triton:
        answer = triton.generate(**ask, num_return_sequences=2).json()
        assert answer["text_output"] == [PROMPT + TEXT] * 2
        assert text_of(triton.infer("ensemble", **ask, stream=True)) == TEXT
        raw = {"input_ids": PROMPT_IDS, "input_lengths": 2, "request_output_len": 3}
        steps = triton.infer("tensorrt_llm", **raw, streaming=True)
        assert [step.as_numpy("output_ids").item() for step in steps] == SCRIPT[:3]
        assert "max_tokens" in triton.generate(**ask | {"max_tokens": 0}).json()["error"]
        with triton.stream() as stream:
            stream.send("ensemble", text_input=PROMPT, max_tokens=ENDLESS, end_id=-1)
            triton.await_metric('"active"', 1)
            stream.client.stop_stream(cancel_requests=True)
        triton.await_metric('"active"', 0)
        assert triton.metric('"iteration_counter"') < ENDLESS
    assert triton.process.returncode == 0 and "`trtstack triton` again" in triton.log.read_text()


def test_numpy_2_is_named_as_the_cause(command, tmp_path):
    """The Python that Triton's environment was made from has NumPy 2."""
    outer = next(path for path in sys.path if list(Path(path).glob("numpy-2.*")))
    code = tmp_path / "models" / "ensemble" / "1" / "model.py"
    code.write_text(f"import sys; sys.path.insert(0, {outer!r})\n{code.read_text()}")
    flags = ("--model-control-mode=explicit", "--load-model=ensemble")
    with pytest.raises(AssertionError, match="numpy<2"), running(command, tmp_path / "log", *flags):
        pass
