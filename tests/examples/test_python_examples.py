import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import SMOLLM2
from trtstack import LLM, SamplingParams

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"


@pytest.fixture
def run_example(engine_for):
    def run(name):
        command = [sys.executable, EXAMPLES / name, engine_for(SMOLLM2, qformat="int4")]
        process = subprocess.run(command, capture_output=True, text=True)
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout

    return run


@pytest.mark.real_model
def test_offline_batch(run_example):
    output = run_example("offline_batch.py")
    assert output.count("\nA: ") == 3
    assert "Paris" in output


@pytest.mark.real_model
def test_asyncio_service(run_example, engine_for):
    output = run_example("asyncio_service.py")
    assert sorted(int(line.split()[0]) for line in output.splitlines()) == [3, 12, 12]
    params = SamplingParams(
        temperature=0, max_tokens=12, ignore_eos=True, skip_special_tokens=False
    )
    with LLM(engine_for(SMOLLM2, qformat="int4")) as llm:
        [result] = llm.generate("The capital of France is", params)
    assert repr(result.prompt + result.outputs[0].text) in output


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_train_adapter(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))
    command = [sys.executable, EXAMPLES / "train_adapter.py", tmp_path / "pirate"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert sum(line.startswith("[int4_awq]") for line in lines) == 3
    assert ["Arr!" in line for line in lines if line.startswith("  ")] == [False, True] * 6
