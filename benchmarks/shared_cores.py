"""Times two cpu engines that decode at once, each with a thread for every core.

They run in one process, where they take turns, and in two, where they compete. One after the
other is the bound: sharing can cost nothing, and gain nothing.
"""

import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import click

from trtstack import LLM, SamplingParams


def decode(llm: LLM, tokens: int) -> None:
    llm.generate([1, 2, 3], SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0))


def serve(engine: str, tokens: int, rounds: int, gate: Any) -> None:
    with LLM(engine) as llm:
        decode(llm, 4)
        for _ in range(rounds):
            gate.wait()
            decode(llm, tokens)
            gate.wait()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def together(worker: Any, gate: Any, engines: tuple[str, ...], tokens: int, rounds: int) -> float:
    workers = [worker(target=serve, args=(engine, tokens, rounds, gate)) for engine in engines]
    for each in workers:
        each.start()
    times = []
    for _ in range(rounds):
        gate.wait()
        times.append(seconds(gate.wait))
    for each in workers:
        each.join()
    return statistics.median(times)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("engines", nargs=2)
@click.option("--tokens", type=click.IntRange(1), default=64)
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(engines: tuple[str, str], tokens: int, rounds: int) -> None:
    with LLM(engines[0]) as first, LLM(engines[1]) as second:

        def in_order() -> None:
            decode(first, tokens)
            decode(second, tokens)

        bound = statistics.median([seconds(in_order) for _ in range(rounds + 1)][1:])
    spawn = multiprocessing.get_context("spawn")
    results = {
        "one after the other": bound,
        "in one process": together(threading.Thread, threading.Barrier(3), engines, tokens, rounds),
        "in two processes": together(spawn.Process, spawn.Barrier(3), engines, tokens, rounds),
    }
    for name, taken in results.items():
        print(f"{name}: {taken:.2f} s, {taken / bound:.2f}x")


if __name__ == "__main__":
    main()
