"""What `make gpu-check` runs, the riskiest first: see docs/internals/development.md."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from gpu_check import ROOT, UNPACKED, WORK
from gpu_check.runner import Command, Skip, Stage

BUILD = WORK / "cmake"
PACKAGES = WORK / "packages"
ON_REQUEST = ("tuned-model", "racecheck")  # each alone may outlast the deadline

_TARGETS = "_executor;trtstack_cuda;trtstack_tensorrt_if_enabled;gpu_tests;gpu_benchmarks"
_RANKS_TEST = BUILD / "tests/cuda/ranks/gpu_ranks_test_gpu"
_REAL_WEIGHTS = ["test_real_weights.py"]
# These open engines with default settings, which take the whole card.
_WHOLE_CARD = ["test_calibrated_engines.py", "test_calibration_on_gpu.py", "test_gpu_profile.py"]


def _programs(folder: str) -> dict[str, Path]:
    found = sorted((BUILD / folder).glob("*"))
    return {path.name: path for path in found if path.is_file() and os.access(path, os.X_OK)}


def _pytest(files: list[str], workers: int = 0, marks: str = "gpu and not two_gpus") -> Command:
    paths = [ROOT / "tests" / "cuda" / file for file in files]
    return [sys.executable, "-m", "pytest", "-v", "-rfEsP", "-m", marks, f"-n{workers}", *paths]


def _whole_model(options: str = "") -> dict[str, Command]:
    return {"8b": [sys.executable, ROOT / "benchmarks/cuda/whole_model.py", *options.split()]}


def all_stages(machine: dict[str, Any], report_folder: Path) -> list[Stage]:
    # Each process has a CUDA context, and small engines.
    workers = max(1, min(len(os.sched_getaffinity(0)), (machine["memory_mib"] or 0) // 4096))
    other_tests = sorted(
        path.name
        for path in (ROOT / "tests" / "cuda").glob("test_*.py")
        if path.name not in _REAL_WEIGHTS + _WHOLE_CARD
    )

    def build() -> dict[str, Command]:
        definitions = {
            "TRTSTACK_CUDA": "ON",
            "TRTSTACK_CUDA_ARCHITECTURES": f"{machine['sm']}{'a' * (machine['sm'] == 90)}-real",
            "TRTSTACK_TESTS": "ON",
            "CMAKE_INCLUDE_PATH": UNPACKED / "include",
        }
        return {
            "pip": [
                *(sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"),
                *("--no-index", "--upgrade", "--target", PACKAGES, ROOT, f"-Cbuild-dir={BUILD}"),
                f"-Cbuild.targets={_TARGETS}",
                *(f"-Ccmake.define.{name}={value}" for name, value in definitions.items()),
            ]
        }

    def self_test() -> dict[str, Command]:
        kernels = report_folder / "kernels.json"
        return {"doctor": [sys.executable, "-m", "gpu_check.traced_self_test", kernels]}

    def kernels() -> dict[str, Command]:
        tests = _programs("tests/cuda/kernels") | _programs("tests/cuda/loading")
        commands = {name: [path] for name, path in tests.items() if name.endswith("_gpu")}
        return commands | {"nccl": [_RANKS_TEST, "--test-suite=one card"]}

    def sanitized(tool: str) -> dict[str, Command]:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        return {name: [*sanitizer, path] for name, path in _programs("tests/cuda/kernels").items()}

    def ranks() -> dict[str, Command]:
        if machine["cards"] < 2:
            raise Skip("there is one GPU")
        return {"collectives": [_RANKS_TEST], "pytest": _pytest([""], marks="two_gpus")}

    def tensorrt() -> dict[str, Command]:
        if not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
            raise Skip("TensorRT is not installed")
        return {"pytest": _pytest(["../tensorrt_target"])}

    def benchmarks() -> dict[str, Command]:
        return {name: [path] for name, path in _programs("benchmarks/cuda").items()}

    return [
        Stage("build", build, is_essential=True),
        Stage("self-test", self_test),
        Stage("real-weights", lambda: {"pytest": _pytest(_REAL_WEIGHTS, workers)}),
        Stage("ranks", ranks),
        Stage("tensorrt", tensorrt),
        Stage("kernels", kernels, at_once=workers),
        Stage("engines", lambda: {"pytest": _pytest(other_tests, workers)}),
        Stage("calibration", lambda: {"pytest": _pytest(_WHOLE_CARD)}),
        Stage("sanitizer", lambda: sanitized("memcheck"), at_once=workers),
        Stage("benchmarks", benchmarks),
        Stage("tune", lambda: _whole_model("--qformats fp8 --workloads 128/128 --tune 1 2048")),
        Stage("model", _whole_model),
        Stage(
            "draft-head", lambda: {"8b": [sys.executable, ROOT / "benchmarks/cuda/draft_step.py"]}
        ),
        Stage("tuned-model", lambda: _whole_model("--tune")),
        Stage("racecheck", lambda: sanitized("racecheck"), at_once=workers),
    ]
