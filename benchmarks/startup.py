"""Seconds from the start of a `trtstack run` process to the first byte of its answer.

    python benchmarks/startup.py ENGINE [--runs N]

The first run is left out: it brings the engine and Python's files into the page cache.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

PROMPT = "What is the capital of France?"


def seconds_to_first_token(engine: str) -> float:
    trtstack = Path(sys.executable).with_name("trtstack")
    start = time.perf_counter()
    with subprocess.Popen([trtstack, "run", engine, PROMPT], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if not process.stdout.read(1):
            sys.exit("trtstack run gave no answer")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Times `trtstack run` to its first token.")
    parser.add_argument("engine")
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    _, *times = [seconds_to_first_token(args.engine) for _ in range(1 + args.runs)]
    print(
        f"first token after {statistics.median(times):.2f} s "
        f"(median of {len(times)}; {min(times):.2f} to {max(times):.2f})"
    )


if __name__ == "__main__":
    main()
