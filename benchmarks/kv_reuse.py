"""Time to the first token when a prefix's KV is reused, against computing it.

    python benchmarks/kv_reuse.py ENGINE [--runs N] [--threads N] [--folder DIR]

A prompt is the prefix and a question of 16 new tokens. Each restore is made by a new executor with
an empty pool, from files that are dropped from the page cache first, or from a Redis server on
loopback that this script starts. Every answer must be the same bits as the computed one.
"""

import argparse
import contextlib
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trtstack.executor as trtllm

QUESTION = 16
GOAL = 10


@contextlib.contextmanager
def redis_server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            if not any("Ready to accept" in line for line in server.stdout):
                sys.exit("redis-server did not start")
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(executor: trtllm.Executor, prompt: list[int], cached: int) -> tuple[float, Any]:
    output = trtllm.OutputConfig(exclude_input_from_output=True, top_log_probs=5)
    request = trtllm.Request(prompt, 1, output_config=output)
    start = time.perf_counter()
    (response,) = executor.await_responses(executor.enqueue_request(request))
    seconds = time.perf_counter() - start
    if response.result.num_cached_tokens != cached:
        sys.exit(f"{response.result.num_cached_tokens} tokens were reused, not {cached}")
    return seconds, response.result.top_log_probs


class Benchmark:
    def __init__(self, engine: str, threads: int | None, seed: int = 0) -> None:
        self._engine, self._threads = engine, threads
        self._random = random.Random(seed)
        self.times: dict[tuple[int, str], list[float]] = defaultdict(list)

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(range(100, 300), k=count)

    def open(self, **tiers: Any) -> trtllm.Executor:
        """With its weights paged in and its speed measured, as in a serving worker."""
        cache = trtllm.KvCacheConfig(enable_partial_reuse=False, **tiers)
        config = trtllm.ExecutorConfig(kv_cache_config=cache, num_threads=self._threads)
        executor = trtllm.Executor(self._engine, executor_config=config)
        first_token(executor, self.tokens(40), cached=0)
        return executor

    def compare(self, length: int, sources: dict[str, dict[str, Any]]) -> None:
        prefix = self.tokens(length)
        prompt = prefix + self.tokens(QUESTION)
        with self.open() as executor:
            seconds, expected = first_token(executor, prompt, cached=0)
        self.times[length, "computed"].append(seconds)

        with contextlib.ExitStack() as stack:
            every_tier = {key: value for tiers in sources.values() for key, value in tiers.items()}
            warm = stack.enter_context(self.open(**every_tier))
            first_token(warm, prefix + self.tokens(QUESTION), cached=0)
            for name, tiers in sources.items():
                if tiers:
                    warm.shutdown()  # which finishes its writes
                executor = stack.enter_context(self.open(**tiers)) if tiers else warm
                if "disk_cache_path" in tiers:
                    drop_from_page_cache(tiers["disk_cache_path"])
                seconds, scores = first_token(executor, prompt, cached=length)
                executor.shutdown()
                if scores != expected:
                    sys.exit(f"the answer from the {name} differs from the computed one")
                self.times[length, name].append(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times reused KV against recomputing it.")
    parser.add_argument("engine")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--folder", default=".", help="on the disk to measure; not a tmpfs")
    args = parser.parse_args()
    if shutil.which("redis-server") is None:
        sys.exit("redis-server is not installed")

    benchmark = Benchmark(args.engine, args.threads)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, redis_server() as url:
        tiers = {"disk": {"disk_cache_path": Path(folder)}, "store": {"store_url": url}}
        for _ in range(args.runs):
            benchmark.compare(1024, {"pool": {}})
            benchmark.compare(2048, tiers)

    for (length, source), times in benchmark.times.items():
        median = statistics.median(times)
        line = f"{length} tokens, {source:8} {1000 * median:7.1f} ms"
        line += f" ({1000 * min(times):.1f} to {1000 * max(times):.1f})"
        if source != "computed":
            ratio = statistics.median(benchmark.times[length, "computed"]) / median
            line += f"  {ratio:.1f}x sooner; the goal is {GOAL}x"
        print(line)


if __name__ == "__main__":
    main()
