"""The base install, as a user gets it: in a new environment, outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import SMOLLM2

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("source", "numpy"), [("git", "numpy"), ("wheel", "numpy<2")])
def test_a_clean_install_builds_and_answers(source, numpy, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, trtstack = tmp_path / "env/bin/pip", tmp_path / "env/bin/trtstack"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("trtstack-*.whl")
    run(pip, "install", package, numpy, cwd=tmp_path)

    run(trtstack, "build", SMOLLM2, "-o", "engine", "--qformat", "int8", cwd=tmp_path)
    assert "Paris" in run(trtstack, "run", "engine", "What is the capital of France?", cwd=tmp_path)
    assert int(run("du", "-sb", "env", cwd=tmp_path).split()[0]) < 350e6
