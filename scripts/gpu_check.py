"""Builds trtstack for this machine's GPU, then tests and times it. Needs no network."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "gpu-check" / "cmake"
PACKAGES = BUILD.parent / "packages"
MODULES = ("scikit_build_core", "pybind11", "onnx_ir", "ml_dtypes", "pytest", "transformers")
RANK_TESTS = "tests/cuda/test_gpu_ranks.py"
GOAL_MARK = "goal\t"  # a benchmark's line: figure, measured, ceiling, goal, verdict

Command = Sequence[str | Path]


def sm_of_each_gpu() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).replace(".", "").split()


def architecture() -> str:
    sm = sm_of_each_gpu()[0]
    return "90a-real" if sm == "90" else f"{sm}-real"


def programs(folder: str) -> list[Path]:
    found = (BUILD / folder).glob("*")
    return sorted(path for path in found if path.is_file() and os.access(path, os.X_OK))


def build() -> Iterator[Command]:
    definitions = {
        "TRTSTACK_CUDA": "ON",
        "TRTSTACK_CUDA_ARCHITECTURES": architecture(),
        "TRTSTACK_TESTS": "ON",
        "CMAKE_INCLUDE_PATH": ROOT / ".gpu-bundle",
    }
    yield [
        *(sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"),
        *("--no-index", "--upgrade", "--target", PACKAGES, ROOT, f"-Cbuild-dir={BUILD}"),
        "-Cbuild.targets=_executor;trtstack_cuda;trtstack_tensorrt_if_enabled;"
        "gpu_tests;gpu_benchmarks",
        *(f"-Ccmake.define.{name}={value}" for name, value in definitions.items()),
    ]


def kernels() -> Iterator[Command]:
    yield from ([test] for test in programs("tests/cuda/kernels"))


def engines() -> Iterator[Command]:
    yield [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "tests/cuda",
        f"--ignore={RANK_TESTS}",
    ]


def ranks() -> Iterator[Command]:
    yield [BUILD / "tests/cuda/ranks/gpu_ranks_test_gpu"]
    yield [sys.executable, "-m", "pytest", "-q", "-m", "gpu", RANK_TESTS]


def tensorrt() -> Iterator[Command]:
    yield [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/tensorrt_target"]


def sanitizer() -> Iterator[Command]:
    for tool in ("memcheck", "racecheck"):
        for test in programs("tests/cuda/kernels"):
            yield ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", test]


def benchmarks() -> Iterator[Command]:
    yield from ([benchmark] for benchmark in programs("benchmarks/cuda"))


def model() -> Iterator[Command]:
    yield [sys.executable, "benchmarks/cuda/whole_model.py"]


STAGES = {
    stage.__name__: stage
    for stage in (build, kernels, engines, ranks, tensorrt, sanitizer, benchmarks, model)
}


def run(command: Command, goals: list[list[str]]) -> bool:
    print("$", *command, flush=True)
    paths = os.pathsep.join(filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    # What is built here does not lie beside NCCL's wheel, where it would look.
    in_wheels = (Path(folder) / "nvidia/nccl/lib/libnccl.so.2" for folder in sys.path)
    if nccl := next(filter(Path.is_file, in_wheels), None):
        environment.setdefault("TRTSTACK_NCCL_LIBRARY", str(nccl))
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout or ():
            if line.startswith(GOAL_MARK):
                goals.append(line.rstrip("\n").split("\t")[1:])
            else:
                print(line, end="", flush=True)
    return process.returncode == 0


def run_stage(stage: Callable[[], Iterator[Command]], goals: list[list[str]]) -> str:
    if stage is tensorrt and not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        return "skipped: TensorRT is not installed"
    if stage is ranks and len(sm_of_each_gpu()) < 2:
        return "skipped: there is one GPU"
    if stage is ranks and not programs("tests/cuda/ranks"):
        return "failed: nothing is built yet, or the build found no nccl.h"
    outcomes = [run(command, goals) for command in stage()]
    if not outcomes:
        return "failed: nothing is built yet"
    return "passed" if all(outcomes) else "failed"


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(*headings, box=None)
    for row in rows:
        table.add_row(*map(Text, row))
    if rows:
        Console(width=140).print("", table)


def check_machine() -> None:
    tools = ("nvidia-smi", "nvcc", "compute-sanitizer")
    missing = [tool for tool in tools if shutil.which(tool) is None]
    missing += [module for module in MODULES if importlib.util.find_spec(module) is None]
    if missing:
        sys.exit(f"gpu-check needs {', '.join(missing)}: see docs/development.md")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"default: {' '.join(STAGES)}")
    names = parser.parse_args().stages or list(STAGES)
    if unknown := [name for name in names if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    check_machine()

    goals: list[list[str]] = []
    outcomes: list[list[str]] = []
    for name in names:
        start = time.monotonic()
        outcome = run_stage(STAGES[name], goals)
        outcomes.append([name, outcome, f"{time.monotonic() - start:.0f}"])
        if name == "build" and outcome != "passed":
            break
    print_table(["Stage", "Outcome", "Seconds"], outcomes)
    print_table(["Figure", "Measured", "Ceiling", "Goal", ""], goals)
    sys.exit(any(outcome.startswith("failed") for _, outcome, _ in outcomes))


if __name__ == "__main__":
    main()
