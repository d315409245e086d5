"""Seconds from the start of a `trtstack run` process to the first byte of its answer.

    python benchmarks/startup.py ENGINE [--runs N]

The first run is left out: it brings the engine and Python's files into the page cache. With an
empty cache folder, a start also hashes the engine, as the first start of a copy does.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROMPT = "What is the capital of France?"


def seconds_to_first_token(engine: str, cache: str) -> float:
    trtstack = Path(sys.executable).with_name("trtstack")
    start = time.perf_counter()
    command, variables = [trtstack, "run", engine, PROMPT], os.environ | {"TRTSTACK_CACHE": cache}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
        assert process.stdout is not None
        if not process.stdout.read(1):
            sys.exit("trtstack run gave no answer")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Times `trtstack run` to its first token.")
    parser.add_argument("engine")
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        _, *times = [seconds_to_first_token(args.engine, cache) for _ in range(1 + args.runs)]
        unverified = seconds_to_first_token(args.engine, f"{cache}/empty")
    print(
        f"first token after {statistics.median(times):.2f} s "
        f"(median of {len(times)}; {min(times):.2f} to {max(times):.2f}); "
        f"{unverified:.2f} s with an empty cache folder"
    )


if __name__ == "__main__":
    main()
