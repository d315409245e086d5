"""When requests are sent."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from trtstack.bench.client import Client, Exchange
from trtstack.bench.workload import Session


@dataclass(frozen=True)
class Load:
    """With neither field set, sessions start at their own arrival times."""

    concurrency: int | None = None  # each user starts a session as its last one ends
    rate: float | None = None  # Poisson arrivals, in sessions a second

    def __str__(self) -> str:
        if self.rate is not None:
            return f"{self.rate:.3g} a second"
        return "as recorded" if self.concurrency is None else f"{self.concurrency} at a time"


@dataclass(frozen=True)
class Run:
    exchanges: list[Exchange]
    seconds: float


async def run(client: Client, sessions: list[Session], load: Load, tick: Callable[[], None]) -> Run:
    """`tick` is called as each session ends."""
    exchanges: list[Exchange] = []
    start = time.perf_counter()

    async def user(queue: Iterable[Session]) -> None:
        for session in queue:
            exchanges.extend(await _converse(client, session, time.perf_counter()))
            tick()

    async def arrive(session: Session, due: float) -> None:
        await asyncio.sleep(due - time.perf_counter())
        # From when it was due, so that a late sender hides no waiting.
        exchanges.extend(await _converse(client, session, min(due, time.perf_counter())))
        tick()

    if load.concurrency is not None:
        shared = iter(sessions)
        await asyncio.gather(*(user(shared) for _ in range(min(load.concurrency, len(sessions)))))
    else:
        arrivals = zip(sessions, _arrival_times(sessions, load.rate), strict=False)
        await asyncio.gather(*(arrive(session, start + offset) for session, offset in arrivals))
    return Run(exchanges, time.perf_counter() - start)


def _arrival_times(sessions: list[Session], rate: float | None) -> Iterable[float]:
    if rate is None:
        return (session.arrival or 0 for session in sessions)
    generator = random.Random(0)  # every run has the same arrivals
    return itertools.accumulate((generator.expovariate(rate) for _ in sessions), initial=0)


async def _converse(client: Client, session: Session, start: float) -> list[Exchange]:
    exchanges: list[Exchange] = []
    prompt: Any = None
    for turn in session.turns:
        if exchanges:
            prompt = [*prompt, {"role": "assistant", "content": exchanges[-1].text}, *turn.prompt]
            start = time.perf_counter()
        else:
            prompt = turn.prompt
        exchanges.append(Exchange(start))
        await client.ask(prompt, turn.max_tokens, exchanges[-1])
        if exchanges[-1].error is not None:
            break
    return exchanges
