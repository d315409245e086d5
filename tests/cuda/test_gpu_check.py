"""What `make gpu-check` reports when it cannot finish, and the record that reports go into."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from gpu_check import ROOT, status
from gpu_check.machine_code import Kernel
from gpu_check.runner import Report, Skip, Stage, run_stages

MACHINE = {
    "card": "Card",
    "cards": 1,
    "sm": 86,
    "driver": "1",
    "nvcc": "1",
    "commit": "abc1234",
    "date": "2026-01-01",
}
EVIDENCE = ("build", "self-test", "real-weights", "engines", "kernels")


def shell(name, script, **settings):
    return Stage(name, lambda: {"sh": ["sh", "-c", script]}, **settings)


def saved_outcomes(folder):
    checks = json.loads((folder / "report.json").read_text())["checks"]
    return {check["stage"]: check["outcome"] for check in checks}


def run(folder, stages, seconds=60, **machine):
    report = Report(folder, MACHINE | machine)
    run_stages(stages, report, seconds, os.environ)
    return report


def test_each_outcome_is_told_apart(tmp_path):
    def absent():
        raise Skip("there is one GPU")

    stages = [
        shell("good", r"printf 'goal\tspeed\t1\t2\t3\tmissed\n'"),
        shell("bad", "exit 1"),
        shell("unable", "exit 77"),
        Stage("absent", absent),
        Stage("empty", dict),
        Stage("unbuilt", lambda: {"program": [tmp_path / "program"]}),
    ]
    report = run(tmp_path, stages)
    assert list(saved_outcomes(tmp_path).values()) == [
        *("passed", "failed", "skipped", "skipped", "failed", "failed")
    ]
    assert report.goals == [["speed", "1", "2", "3", "missed"]]
    assert not report.is_clean


def test_a_pytest_run_that_skips_everything_has_not_passed(tmp_path):
    (tests := tmp_path / "test_it.py").write_text(
        "import pytest\ndef test(): pytest.skip('no GPU')"
    )
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", tests]
    run(tmp_path, [Stage("engines", lambda: {"pytest": command})])
    assert saved_outcomes(tmp_path) == {"engines": "skipped"}


def test_nothing_follows_a_failed_build(tmp_path):
    run(tmp_path, [shell("build", "exit 1", is_essential=True), shell("next", "true")])
    assert saved_outcomes(tmp_path) == {"build": "failed", "next": "not reached"}


def test_the_deadline_ends_a_hang(tmp_path):
    report = run(tmp_path, [shell("hangs", "sleep 600"), shell("next", "true")], seconds=1)
    assert saved_outcomes(tmp_path) == {"hangs": "cut off", "next": "not reached"}
    assert not report.is_clean


def test_a_killed_run_leaves_its_report(tmp_path):
    program = """
import os, pathlib, sys
from gpu_check.runner import Report, Stage, run_stages
scripts = {"first": "true", "second": "kill -9 $PPID", "third": "true"}
stages = [Stage(n, lambda s=s: {"sh": ["sh", "-c", s]}) for n, s in scripts.items()]
run_stages(stages, Report(pathlib.Path(sys.argv[1]), {}), 60, os.environ)
"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT / "scripts")
    assert ended.returncode == -signal.SIGKILL
    assert list(saved_outcomes(tmp_path).values()) == ["passed", "cut off", "not reached"]


@pytest.mark.parametrize(
    ("scripts", "commit", "cause"),
    [
        ({"benchmarks": "exit 1"}, "abc1234", "the stage benchmarks failed"),
        ({"engines": "exit 77"}, "abc1234", "did not pass in full: engines"),
        ({}, "abc1234-dirty", "in no commit"),
    ],
)
def test_a_report_that_is_no_evidence_is_not_recorded(scripts, commit, cause, tmp_path):
    scripts = dict.fromkeys(EVIDENCE, "true") | scripts
    run(tmp_path, [shell(*stage) for stage in scripts.items()], commit=commit)
    with pytest.raises(ValueError, match=cause):
        status.entry_from(tmp_path)


def test_a_changed_kernel_shows_as_unproven(tmp_path):
    run(tmp_path, [shell(name, "true") for name in EVIDENCE])
    (tmp_path / "kernels.json").write_text('["aa", "bb"]')
    record = [status.entry_from(tmp_path)]
    decode = Kernel("attention_decode", 80, frozenset(), "aa")
    prefill = replace(decode, name="attention_prefill", digest="bb")
    for_a_newer_card = replace(decode, sm=89, digest="cc")
    rows = status.table_rows(record, [decode, prefill, for_a_newer_card])
    assert list(rows) == ["| Card | Attention | 2 | 0 | abc1234 |"]
    rows = status.table_rows(record, [decode, replace(prefill, digest="dd")])
    assert list(rows) == ["| Card | Attention | 1 | **1** | abc1234 |"]
