"""Runs stages of commands against a deadline. Its report on disk is true at every moment."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

PASSED, FAILED, SKIPPED, CUT_OFF, NOT_REACHED = (
    "passed",
    "failed",
    "skipped",
    "cut off",
    "not reached",
)
_SKIP_STATUS = 77
_GOAL_MARK = "goal\t"  # a benchmark's line: figure, measured, ceiling, goal, verdict
_PYTEST_SKIPPED_ALL = re.compile(r"\d+ skipped")  # passes come first in its last line
_FAILURE_LINES = 40

Command = Sequence[str | Path]


class Skip(Exception):
    """This machine lacks what a stage needs."""


@dataclass(frozen=True)
class Stage:
    name: str
    commands: Callable[[], Mapping[str, Command]]  # by name; called when the stage is reached
    at_once: int = 1
    is_essential: bool = False  # nothing after it can run unless it passes


@dataclass
class Check:
    stage: str
    name: str = ""
    outcome: str = NOT_REACHED
    seconds: int = 0
    summary: str = ""


@dataclass
class Report:
    folder: Path
    machine: dict[str, Any]
    checks: list[Check] = field(default_factory=list)
    goals: list[list[str]] = field(default_factory=list)

    @property
    def is_clean(self) -> bool:
        return all(check.outcome in (PASSED, SKIPPED) for check in self.checks)

    def log_of(self, check: Check) -> Path:
        return self.folder / "logs" / f"{check.stage}-{check.name}.log"

    def save(self) -> None:
        content = self.machine | {"checks": list(map(asdict, self.checks)), "goals": self.goals}
        unfinished = self.folder / "report.json.new"
        unfinished.write_text(json.dumps(content, indent=1))
        unfinished.replace(self.folder / "report.json")


def run_stages(
    stages: Sequence[Stage], report: Report, seconds: float, environment: Mapping[str, str]
) -> None:
    """Stops what is running at the deadline, or at KeyboardInterrupt, and returns."""
    deadline = time.monotonic() + seconds
    (report.folder / "logs").mkdir(parents=True, exist_ok=True)
    report.checks = [Check(stage.name) for stage in stages]
    report.save()
    with contextlib.suppress(KeyboardInterrupt, TimeoutError):
        for stage in stages:
            _run_stage(stage, _list_checks(stage, report), report, deadline, environment)
            if stage.is_essential and any(check.outcome == FAILED for check in report.checks):
                break
    report.save()


def _list_checks(stage: Stage, report: Report) -> list[tuple[Check, Command]]:
    """Replaces the stage's line in the report with a line for each of its commands."""
    index, whole = next((i, c) for i, c in enumerate(report.checks) if c.stage == stage.name)
    try:
        listed = [(Check(stage.name, name), command) for name, command in stage.commands().items()]
    except Skip as reason:
        whole.outcome, whole.summary = SKIPPED, str(reason)
        return []
    if listed:
        report.checks[index : index + 1] = [check for check, _ in listed]
    else:
        whole.outcome, whole.summary = FAILED, "it found nothing to run"
    return listed


def _run_stage(
    stage: Stage,
    waiting: list[tuple[Check, Command]],
    report: Report,
    deadline: float,
    environment: Mapping[str, str],
) -> None:
    running: dict[subprocess.Popen[bytes], tuple[Check, float]] = {}
    try:
        while waiting or running:
            if time.monotonic() > deadline:
                raise TimeoutError
            if waiting and len(running) < stage.at_once:
                check, command = waiting.pop(0)
                check.outcome = CUT_OFF  # until it ends, since we may be killed first
                report.save()
                try:
                    process = _start(command, report.log_of(check), environment)
                    running[process] = check, time.monotonic()
                except OSError as error:  # it has not been built
                    check.outcome, check.summary = FAILED, str(error)
                continue
            time.sleep(0.1)
            for process, (check, start) in list(running.items()):
                check.seconds = round(time.monotonic() - start)
                if process.poll() is not None:
                    del running[process]
                    _conclude(check, process.returncode, report)
    finally:
        _stop(list(running))
        for check, _ in running.values():
            _read_log(check, report)


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Asks first, since only ninja can end its compilers, which have groups of their own."""
    for request in (signal.SIGTERM, signal.SIGKILL) if processes else ():
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, request)
        time.sleep(0.5)
    for process in processes:
        process.wait()


def _start(command: Command, log: Path, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    with log.open("wb") as file:
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )


def _read_log(check: Check, report: Report) -> list[str]:
    lines = report.log_of(check).read_text(errors="replace").splitlines()
    report.goals += [line.split("\t")[1:] for line in lines if line.startswith(_GOAL_MARK)]
    return [line for line in lines if line.strip() and not line.startswith(_GOAL_MARK)]


def _conclude(check: Check, status: int, report: Report) -> None:
    lines = _read_log(check, report)
    check.summary = " ".join(lines[-1].strip("= ").split()) if lines else ""
    check.outcome = {0: PASSED, _SKIP_STATUS: SKIPPED}.get(status, FAILED)
    if check.outcome == PASSED and _PYTEST_SKIPPED_ALL.match(check.summary):
        check.outcome = SKIPPED
    report.save()
    if check.outcome == FAILED:
        print(*lines[-_FAILURE_LINES:], sep="\n")
    print(f"{check.stage}, {check.name}: {check.outcome} in {check.seconds} s", flush=True)
