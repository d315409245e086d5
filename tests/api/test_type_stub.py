"""_executor.pyi against the compiled module."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_type_stub_matches_the_module(tmp_path):
    (tmp_path / "allowed").write_text(r".*\.__pybind11_native_enum__")
    check = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", "trtstack._executor", "--allowlist", "allowed"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": f"{ROOT}/python:{ROOT}/builder"},
        capture_output=True,
        text=True,
    )
    assert check.returncode == 0, check.stdout + check.stderr
