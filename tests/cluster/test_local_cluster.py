"""examples/cluster/local_cluster.py."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from cluster.prompts import REUSABLE, cached, prompt
from cluster.services import is_listening

SCRIPT = Path(__file__).parents[2] / "examples" / "cluster" / "local_cluster.py"


@pytest.mark.parametrize(
    ("flags", "transferred"),
    [(["--prefill", "1", "--workers", "1"], REUSABLE), pytest.param([], 0, marks=pytest.mark.slow)],
)
def test_it_serves_and_stops_all_that_it_started(engine, flags, transferred):
    command = [sys.executable, SCRIPT, engine, "--port", "0", *flags, "--", "--threads", "1"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as cluster,
        httpx.Client(timeout=120, trust_env=False) as http,
    ):
        try:
            ports = [int(cluster.stdout.readline().rpartition(":")[2]) for _ in range(4)]
            _, _, worker, router = (f"http://127.0.0.1:{port}" for port in ports)

            def reused(question):
                body = {"model": "model", "prompt": prompt(1, question), "max_tokens": 2}
                return cached(http.post(f"{router}/v1/completions", json=body).json())

            assert reused(0) == 0
            metrics = http.get(f"{worker}/metrics").text
            assert re.search(rf"^trtstack_cached_tokens_total\S* {transferred}\b", metrics, re.M)
            assert reused(1) == REUSABLE
        finally:
            cluster.send_signal(signal.SIGTERM)
    assert cluster.returncode == 0
    assert not any(map(is_listening, ports))


def test_it_ends_when_a_worker_cannot_start(engine):
    command = [sys.executable, SCRIPT, engine, "--port", "0", "--", "--no-such-flag"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "worker has ended" in ended.stderr and "Traceback" not in ended.stderr
    assert not is_listening(int(ended.stdout.rpartition(":")[2]))
