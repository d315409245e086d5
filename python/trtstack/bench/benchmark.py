"""One benchmark: warm up, measure one load or a sweep, and record how."""

import itertools
import math
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trtstack import __version__, _executor
from trtstack.bench.client import Client
from trtstack.bench.load import Load, Run, run
from trtstack.bench.summary import Slo, Summary, summarize
from trtstack.bench.sweep import sweep
from trtstack.bench.trace import Trace
from trtstack.bench.workload import Synthetic
from trtstack_machine.gpu import probe_gpus

_SESSIONS_PER_USER = 4
_SECONDS_OF_ARRIVALS = 20
_FEWEST_SESSIONS = 8


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    workload: Synthetic | Trace
    load: Load  # where a sweep starts
    slo: Slo
    sweep: bool
    requests: int | None  # sessions in each run; None: enough for the load
    warmup: int
    repeats: int
    seed: int

    async def measure(
        self,
        client: Client,
        progress: Callable[[str, int, int], None],
        warmed_up: Callable[[], object] = lambda: None,
    ) -> list[Summary]:
        run_numbers, never_answered = itertools.count(), True

        async def run_once(stage: str, count: int, load: Load) -> Run:
            nonlocal never_answered
            sessions = self.workload.sessions(count, f"{self.seed}/{next(run_numbers)}")
            done = itertools.count(1)
            progress(stage, 0, len(sessions))
            result = await run(
                client, sessions, load, lambda: progress(stage, next(done), len(sessions))
            )
            never_answered &= all(exchange.error is not None for exchange in result.exchanges)
            if never_answered:
                raise ValueError(f"every request failed: {result.exchanges[0].error}")
            return result

        async def measure_at(load: Load) -> Summary:
            runs = [
                await run_once(f"Run {n + 1}, {load}", self._sessions_for(load), load)
                for n in range(self.repeats)
            ]
            return summarize(runs, load, self.slo)

        if self.warmup:
            await run_once("Warming up", self.warmup, Load(concurrency=self.warmup))
        warmed_up()
        if self.sweep:
            return await sweep(measure_at, self.load, self.requests)
        return [await measure_at(self.load)]

    def _sessions_for(self, load: Load) -> int:
        users, arrivals = load.concurrency or 0, (load.rate or 0) * _SECONDS_OF_ARRIVALS
        enough = max(_FEWEST_SESSIONS, _SESSIONS_PER_USER * users, math.ceil(arrivals))
        return self.requests or enough


def describe_machine() -> dict[str, Any]:
    """The machine that sends the load, which for an engine also runs it."""
    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "trtstack": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor and processor[1],
        **_executor.cpu_info(),
        "gpus": [gpu.name for gpu in probe_gpus().gpus],
        "load_average": os.getloadavg()[0],
    }
