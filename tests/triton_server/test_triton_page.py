"""Runs the commands of docs/triton.md as they are written, but for the ports."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from api.scripted_model import TEXT
from docs.pages import examples
from triton_server.tritonserver import EXPLICIT, running


@pytest.mark.slow
def test_the_page(scripted_engine, tmp_path, monkeypatch):
    (tmp_path / "engine").symlink_to(scripted_engine)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "*")
    triton, answers = None, []
    with contextlib.ExitStack() as stack:
        for example in examples("docs/triton.md"):
            command = example.text.replace("$PWD", str(tmp_path))
            if command.startswith("tritonserver"):
                triton = stack.enter_context(running(command, tmp_path / "log", *EXPLICIT))
                continue
            if command.startswith("curl"):
                command = command.replace("localhost:8000", f"-sS --fail {triton.http.base_url}")
            output = subprocess.check_output(command, shell=True, cwd=tmp_path)
            answers += [json.loads(output)["text_output"]] if "/generate" in command else []
        assert answers == ["The sky is" + TEXT[TEXT.index("t") :]] * 2
        assert triton.http.get("/v2/models/trtstack_executor").json()["versions"] == ["2"]
        assert triton.generate("small_ensemble", text_input="a b", max_tokens=1).is_success
