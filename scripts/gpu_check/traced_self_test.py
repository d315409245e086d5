"""Runs `trtstack doctor --self-test`, and writes down the machine code that it launched."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from gpu_check.machine_code import demangled, read_kernels
from trtstack.cli import main as trtstack
from trtstack_machine.gpu import find_cuda_backend


def launched_by_self_test() -> set[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        try:
            trtstack(["doctor", "--self-test"])
        except SystemExit as end:
            if end.code:
                raise
    return {event.name() for event in profile.profiler.kineto_results.events()}


def main(output: Path) -> None:
    with ThreadPoolExecutor() as threads:
        disassembly = threads.submit(read_kernels, find_cuda_backend())
        start = time.monotonic()
        names = launched_by_self_test()
        seconds = time.monotonic() - start
        kernels = disassembly.result()
    passed = [kernel for kernel in kernels if names & {kernel.name, demangled(kernel.name)}]
    for kernel in kernels:
        if kernel not in passed:
            print("not launched:", demangled(kernel.name)[:200])
    if not passed:
        sys.exit("the profiler saw none of our kernels")
    output.write_text(json.dumps(sorted({kernel.digest for kernel in passed})))
    print(f"launched {len(passed)} of {len(kernels)} kernels in {seconds:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
