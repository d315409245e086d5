"""The C++ plugin library in real TensorRT libraries."""

import subprocess

import numpy as np
import pytest

from support.plans import read_constant, read_plan
from tensorrt_target.plugin_fields import FIELDS
from trtstack.engine import Engine
from trtstack_machine.tensorrt_install import NO_BACKEND


@pytest.mark.parametrize("operation", FIELDS)
@pytest.mark.parametrize("tensorrt", ["lean", "rtx"])
def test_fields_survive_serialization(tensorrt, operation, shells_library, tensorrt_libraries):
    program = shells_library.parents[1] / "tests" / "tensorrt_target" / "plugin_round_trip"
    fields = [f"{name}={value}" for name, value in FIELDS[operation].items()]
    command = [program, tensorrt_libraries[tensorrt], shells_library, operation, *fields]
    printed = (line.split("=") for line in subprocess.check_output(command, text=True).split())
    assert {name: float(value) for name, value in printed} == FIELDS[operation]


def test_both_shells_build_the_same_engine(
    shells_library, contracts_library, build_with, tiny_llama
):
    cpp, python = (
        build_with(library, tiny_llama, qformat="int4")  # which has a dense model's plugins
        for library in (shells_library, contracts_library)
    )
    assert [NO_BACKEND in " ".join(built.notices) for built in (cpp, python)] == [False, True]
    first, second = (
        read_constant(built.path, read_plan(built.path)["tensorrt"]["serialized"], np.uint8)
        for built in (cpp, python)
    )
    # TensorRT numbers the dynamic dimensions differently in each run.
    assert first.size == second.size and np.count_nonzero(first != second) < 200


@pytest.mark.slow
def test_the_shells_build_each_rank_of_a_mixture(shells_library, build_with, tiny_checkpoint):
    """It has the other plugins. No two builds of it are alike enough to compare their bytes."""
    built = build_with(shells_library, tiny_checkpoint("qwen3_moe"), qformat="int4", tp_size=2)
    for plan in map(Engine.open(built.path).read_plan, (0, 1)):
        stored = sum(weight["data"]["size"] for weight in plan["weights"].values())
        assert plan["tensorrt"]["serialized"]["size"] > stored
