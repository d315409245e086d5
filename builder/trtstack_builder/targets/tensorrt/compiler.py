"""Runs TensorRT's builder in a process of its own, since some of its failures abort."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

from trtstack_builder.engine.engine_file import Json
from trtstack_builder.errors import BuildError, Notify, Progress
from trtstack_builder.targets.tensorrt.interface import Interface
from trtstack_builder.targets.tensorrt.target import TensorRtTarget
from trtstack_machine import tensorrt_install
from trtstack_machine.cache import open_cache_folder
from trtstack_machine.gpu import find_library
from trtstack_machine.tensorrt_install import RTX

_WORKER = "trtstack_builder.targets.tensorrt.worker"
_STAGE = "Compiling with TensorRT"


def compile_onnx(
    target: TensorRtTarget,
    interface: Interface,
    model: Path,
    serialized: Path,
    progress: Progress,
    notify: Notify,
) -> str:
    """Writes the engine to `serialized`, and returns TensorRT's version."""
    job = {
        "flavour": target.flavour,
        "offline_sm": target.sm if target.builds_offline else None,
        "model": str(model),
        "serialized": str(serialized),
        "inputs": interface.inputs(),
        "profiles": list(interface.profiles().values()),
        # TensorRT-RTX times nothing as it builds, and a cache would make it look for a GPU.
        "timing_caches": None if target.flavour == RTX else _timing_caches(),
        "sm": target.sm,
    } | _find_plugins(target.flavour, notify)
    progress(_STAGE, 0, 1)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        environment = _environment(target.flavour, Path(folder))
        (job_file := Path(folder) / "job.json").write_text(json.dumps(job))
        outcome = _run_worker(job_file, environment, log, progress)
        if "version" not in outcome:
            log.seek(0)
            raise BuildError(f"TensorRT could not build the engine: {_cause(outcome, log)}")
    progress(_STAGE, 1, 1)
    return str(outcome["version"])


def _timing_caches() -> str | None:
    try:
        return str(open_cache_folder("tensorrt"))
    except OSError:  # a cache only saves time
        return None


def _find_plugins(flavour: str, notify: Notify) -> Json:
    if shells := find_library(tensorrt_install.BACKEND_LIBRARY):
        if mismatch := tensorrt_install.headers_mismatch(flavour):
            notify(f"this machine cannot run the engine, because {mismatch}")
        return {"shells": str(shells.absolute())}
    if contracts := find_library(tensorrt_install.CONTRACTS_LIBRARY):
        notify(f"this machine cannot run the engine, because {tensorrt_install.NO_BACKEND}")
        return {"contracts": str(contracts.absolute())}
    raise BuildError(tensorrt_install.NO_BACKEND)


def _environment(flavour: str, folder: Path) -> dict[str, str]:
    """TensorRT-RTX's parser loads its core by an unversioned name that the wheel lacks."""
    environment = dict(os.environ)
    wheel = importlib.util.find_spec("tensorrt_rtx_libs") if flavour == RTX else None
    if wheel is not None and wheel.origin is not None:
        core = min(Path(wheel.origin).parent.glob("libtensorrt_rtx.so*"))
        (folder / "libtensorrt_rtx.so").symlink_to(core)
        paths = [str(folder), environment.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    return environment


def _run_worker(job: Path, environment: dict[str, str], log: IO[str], progress: Progress) -> Json:
    """Each line of the worker's output is a JSON object. Returns all but the progress, merged."""
    outcome: Json = {}
    command = [sys.executable, "-P", "-m", _WORKER, str(job)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log) as worker:
        try:
            for event in map(json.loads, worker.stdout or ()):
                if "done" in event:
                    progress(_STAGE, event["done"], event["total"])
                else:
                    outcome = event | outcome  # the first error is the cause of the others
        except BaseException:
            worker.kill()
            raise
    return outcome | {"status": worker.returncode}


def _cause(outcome: Json, log: IO[str]) -> str:
    if "error" in outcome:
        return " ".join(outcome["error"].split())
    status = outcome["status"]
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"{''.join(log.read().strip().splitlines()[-1:]) or 'its process ended'} ({ending})"
