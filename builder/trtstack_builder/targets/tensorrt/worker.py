"""The process that imports TensorRT. compiler.py starts it, and reads the events that it prints."""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trtstack_builder.targets.tensorrt import python_shells
from trtstack_machine.tensorrt_install import RTX

Json = dict[str, Any]
Report = Callable[..., None]  # takes an event's fields

_OLDEST_FULL_MAJOR = 10
_OLDEST_RTX = (1, 7)  # earlier ones refuse plugin nodes


class Failure(Exception):
    """What TensorRT has logged before it, if anything, is the better explanation."""


def build(job: Json, report: Report) -> None:
    trt = importlib.import_module(job["flavour"])
    version = _checked_version(trt, job["flavour"])
    logger = _logger(trt, report)
    builder = trt.Builder(logger)
    _register_plugins(trt, job, report)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)  # it owns the weights until the build is over
    if not parser.parse_from_file(job["model"]):
        raise Failure(parser.get_error(0) if parser.num_errors else "it cannot parse the graph")

    config = _configure(trt, builder, job)
    monitor = _monitor(trt, report)
    config.progress_monitor = monitor
    with _timing_cache(config, job, version):
        serialized = builder.build_serialized_network(network, config)
        if serialized is None:
            raise Failure("its builder gave no reason")
    Path(job["serialized"]).write_bytes(serialized)
    report(version=version)


def _checked_version(trt: Any, flavour: str) -> str:
    numbers = tuple(map(int, re.findall(r"\d+", trt.__version__)[:3]))
    oldest = _OLDEST_RTX if flavour == RTX else (_OLDEST_FULL_MAJOR,)
    if numbers < oldest:
        needed = ".".join(map(str, oldest))
        raise Failure(f"{flavour} is {trt.__version__}, and {needed} or newer is needed")
    return ".".join(map(str, numbers))


def _register_plugins(trt: Any, job: Json, report: Report) -> None:
    registry = trt.get_plugin_registry()
    if "contracts" in job:
        python_shells.register(trt, registry, job["contracts"], lambda text: report(error=text))
    elif registry.load_library(job["shells"]) is None:
        raise Failure(f"it cannot load {job['shells']}")


def _configure(trt: Any, builder: Any, job: Json) -> Any:
    config = builder.create_builder_config()
    config.max_aux_streams = 0  # the layers share one work list, and count in it
    if job["flavour"] == RTX:  # or it may allocate as it runs, which a CUDA graph cannot hold
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if (sm := job["offline_sm"]) is not None:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), 0):
            raise Failure(f"it does not target sm_{sm}")
    for ranges in job["profiles"]:
        profile = builder.create_optimization_profile()
        for name, (rows, *width) in job["inputs"].items():
            profile.set_shape(name, *([count, *width] for count in ranges[rows]))
        config.add_optimization_profile(profile)
    return config


@contextmanager
def _timing_cache(config: Any, job: Json, version: str) -> Iterator[None]:
    """A cache only saves time, so one that cannot be read or written is done without."""
    if job["timing_caches"] is None:
        yield
        return
    path = Path(job["timing_caches"]) / f"timings-{version}-sm{job['sm']}"
    saved = b""
    with suppress(OSError):
        saved = path.read_bytes()
    for content in (saved, b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            break
    yield
    with suppress(OSError):
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        draft.write_bytes(config.get_timing_cache().serialize())
        draft.chmod(0o600)
        draft.replace(path)


def _logger(trt: Any, report: Report) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, text: str) -> None:
            # The parser logs a whole node before the cause, which it also keeps for the asking.
            if int(severity) <= int(trt.ILogger.ERROR) and not text.startswith("ModelImporter"):
                report(error=text)

    return Logger()


def _monitor(trt: Any, report: Report) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Reports the outermost phase's steps."""

        phase, steps = None, 0

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            if parent is None:
                self.phase, self.steps = name, steps

        def step_complete(self, name: str, step: int) -> bool:
            if name == self.phase:
                report(done=step + 1, total=self.steps)
            return True

        def phase_finish(self, name: str) -> None:
            pass

    return Monitor()


def main() -> None:
    # The events get the real output to themselves; whatever TensorRT prints goes to the log.
    events = os.dup(1)
    os.dup2(2, 1)

    def report(**event: Any) -> None:
        os.write(events, json.dumps(event).encode() + b"\n")

    try:
        build(json.loads(Path(sys.argv[1]).read_text()), report)
    except (Failure, ImportError, OSError, TypeError) as error:  # a failed factory is a TypeError
        report(error=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
