"""What a fetch from Redis costs, with almost nothing computed beside it.

    python benchmarks/store_fetch.py ENGINE [--against PYTHONPATH] [--tokens N] [--runs N]

A prompt is a prefix and one new token. A new executor with an empty pool answers it twice: from a
Redis server on loopback, and then from its pool. The fetch is the difference. With --against, the
runs alternate with those of the trtstack that is found on that path.
"""

import argparse
import importlib.machinery
import multiprocessing
import os
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack


def use_path(path: str | None) -> None:
    if path is not None:
        sys.path[:0] = path.split(os.pathsep)
        sys.meta_path.insert(0, importlib.machinery.PathFinder)  # ahead of an editable install


def time_fetch(args: argparse.Namespace, url: str, *, fills: bool = False) -> tuple[float, float]:
    """Milliseconds to the first token: from the store, and from the pool."""
    from kv_reuse import Benchmark, first_token  # after use_path

    benchmark = Benchmark(args.engine, args.threads, seed=time.time_ns())  # for its warm-up
    prompt = random.Random(0).choices(range(100, 300), k=args.tokens + 1)
    with benchmark.open(store_url=url) as executor:
        store, _ = first_token(executor, prompt, cached=0 if fills else args.tokens)
        time.sleep(0.05)  # for the tier to renew the blocks that were fetched
        pool, _ = first_token(executor, prompt, cached=args.tokens)
        return 1000 * store, 1000 * pool


def main() -> None:
    from kv_reuse import redis_server

    parser = argparse.ArgumentParser(description="Times a fetch from Redis.")
    parser.add_argument("engine")
    parser.add_argument("--against", metavar="PYTHONPATH", help="another build of trtstack")
    parser.add_argument("--tokens", type=int, default=2048, help="a multiple of the block size")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    paths = {"this": None} | ({"other": args.against} if args.against else {})
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in paths}
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {}
        for name, path in paths.items():
            url = stack.enter_context(redis_server())
            worker = stack.enter_context(ProcessPoolExecutor(1, spawn, use_path, (path,)))
            worker.submit(time_fetch, args, url, fills=True).result()
            workers[name] = worker, url
        for _ in range(args.runs):
            for name, (worker, url) in workers.items():
                times[name].append(worker.submit(time_fetch, args, url).result())

    for label, pick in (("best", min), ("median", statistics.median)):
        fetches = {}
        for name, runs in times.items():
            store, pool = map(pick, zip(*runs, strict=True))
            fetches[name] = store - pool
            print(f"{label:6} {name:5} {store:6.1f} - {pool:5.1f} = {store - pool:6.1f} ms")
        if args.against:
            print(f"{label:6} this takes {fetches['this'] / fetches['other']:.2f} times as long")


if __name__ == "__main__":
    main()
