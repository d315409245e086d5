"""The C++ plugin library in real TensorRT libraries."""

import subprocess

import numpy as np
import pytest

from support.plans import read_constant, read_plan
from tensorrt_target.plugin_fields import FIELDS


@pytest.mark.parametrize("operation", FIELDS)
@pytest.mark.parametrize("tensorrt", ["lean", "rtx"])
def test_fields_survive_serialization(tensorrt, operation, shells_library, tensorrt_libraries):
    program = shells_library.parents[1] / "tests" / "tensorrt_target" / "plugin_round_trip"
    fields = [f"{name}={value}" for name, value in FIELDS[operation].items()]
    command = [program, tensorrt_libraries[tensorrt], shells_library, operation, *fields]
    printed = (line.split("=") for line in subprocess.check_output(command, text=True).split())
    assert {name: float(value) for name, value in printed} == FIELDS[operation]


@pytest.mark.parametrize(("family", "tp_size"), [("llama", 1), ("qwen3_moe", 2)])
def test_both_shells_build_the_same_engine(
    family, tp_size, shells_library, contracts_library, build_with, tiny_checkpoint
):
    """Between them, the two models have every plugin."""
    cpp, python = (
        build_with(library, tiny_checkpoint(family), qformat="int4", tp_size=tp_size)
        for library in (shells_library, contracts_library)
    )
    assert len(python.notices) == len(cpp.notices) + 1
    first, second = (
        read_constant(built.path, read_plan(built.path)["tensorrt"]["serialized"], np.uint8)
        for built in (cpp, python)
    )
    # TensorRT numbers the dynamic dimensions differently in each run.
    assert first.size == second.size and np.count_nonzero(first != second) < 200
