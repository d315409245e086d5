"""`trtstack doctor`."""

import dataclasses
import importlib
import json
import platform
from collections.abc import Iterator
from typing import Any

import click

from trtstack import __version__
from trtstack.cli.options import json_option
from trtstack.cli.tables import aligned
from trtstack_machine import compiled_backend, gpu, nccl, tensorrt_install

Json = dict[str, Any]


@click.command("doctor")
@json_option
@click.option("--self-test", is_flag=True, help="Compare each GPU operation with the CPU's.")
def command(as_json: bool, self_test: bool) -> None:
    """Show what this machine can run, and what is missing.

    The exit status is 1 if `--target auto` would fail, or choose a target that cannot run; with
    --self-test, if an operation gives wrong numbers.
    """
    if self_test:
        from trtstack.cli.self_test import run_self_test  # it needs the C++ module to load

        raise click.exceptions.Exit(0 if run_self_test(as_json) else 1)
    report = _examine()
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(aligned([*_rows(report)])))
    if report["auto_target"] is None or not report["targets"][report["auto_target"]]["can_run"]:
        raise click.exceptions.Exit(1)


def _examine() -> Json:
    probe, backend = gpu.probe_gpus(), gpu.find_cuda_backend()
    try:
        cpu, missing = importlib.import_module("trtstack._executor").cpu_info(), []
    except ImportError as error:
        cpu, missing = None, [f"the C++ executor does not load ({error}): reinstall trtstack"]
    except ValueError as error:
        cpu, missing = None, [str(error)]
    missing_for_any_gpu = missing + ([] if probe.usable_gpu else [probe.why_no_gpu])
    if backend is None:
        problems = [f"the CUDA back end is not installed: {probe.how_to_install_backend}"]
    else:
        problems = compiled_backend.problems(backend, probe)
    missing_for_cuda = missing_for_any_gpu + problems
    try:
        auto_target, _ = gpu.choose_target(probe, backend)
    except gpu.TargetError:
        auto_target = None
    return {
        "version": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu,
        "gpus": [dataclasses.asdict(found) for found in probe.gpus],
        "driver_cuda": probe.cuda_version,
        "cuda_backend": backend and str(backend),
        "cuda_backend_compiled_for": compiled_backend.describe(backend, "compiled_for"),
        "nccl": nccl.version(),
        "nccl_problem": nccl.problem(probe),
        "targets": {
            "cpu": {"can_run": not missing, "missing": missing},
            "cuda": {"can_run": not missing_for_cuda, "missing": missing_for_cuda},
            "tensorrt": _examine_tensorrt(probe, missing_for_any_gpu),
        },
        "auto_target": auto_target,
    }


def _examine_tensorrt(probe: gpu.Probe, missing_for_any_gpu: list[str]) -> Json:
    flavours = tensorrt_install.installed_flavours()
    missing = missing_for_any_gpu + ([] if flavours else [tensorrt_install.NO_TENSORRT])
    if (backend := gpu.find_library(tensorrt_install.BACKEND_LIBRARY)) is None:
        missing.append(tensorrt_install.NO_BACKEND)
    else:
        missing += compiled_backend.problems(backend, probe)
    for preferred in flavours[:1]:
        headers = tensorrt_install.headers_mismatch(preferred)
        missing += filter(None, [headers, tensorrt_install.driver_mismatch(preferred, probe)])
    can_build = tensorrt_install.RTX in flavours or (bool(flavours) and not missing_for_any_gpu)
    return {
        "can_run": not missing,
        "missing": missing,
        "can_build": can_build,
        "found": flavours,
        "headers": tensorrt_install.compiled_headers(),
    }


def _rows(report: Json) -> Iterator[tuple[str, str]]:
    yield "trtstack", "{version}, Python {python}, {system}".format_map(report)
    if report["cpu"]:
        yield "CPU", "{kernels} kernels, {threads} threads".format_map(report["cpu"])
    for found in report["gpus"]:
        yield "GPU", f"{found['name']}, sm_{found['sm']}, {found['memory_bytes'] / 2**30:.0f} GiB"
    if report["driver_cuda"]:
        yield "Driver", f"supports CUDA {report['driver_cuda']}"
    if report["cuda_backend"]:
        yield "CUDA back end", report["cuda_backend"]
        if report["cuda_backend_compiled_for"]:
            yield "", report["cuda_backend_compiled_for"]
        yield "NCCL", report["nccl"] or "not found"
        if report["nccl_problem"]:
            yield "", f"- {report['nccl_problem']}"
    if flavours := report["targets"]["tensorrt"]["found"]:
        yield "TensorRT", ", ".join(flavours)
    if headers := report["targets"]["tensorrt"]["headers"]:
        yield "TensorRT back end", f"compiled against the headers of {headers}"
    for name, target in report["targets"].items():
        lacking = "builds, but cannot run:" if target.get("can_build", True) else "cannot build:"
        yield f"Target {name}", "builds and runs" if target["can_run"] else lacking
        yield from (("", f"- {problem}") for problem in target["missing"])
    yield "--target auto", report["auto_target"] or "fails until the CUDA back end is installed"
