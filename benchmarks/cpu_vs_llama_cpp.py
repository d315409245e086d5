"""Times a cpu engine and llama.cpp on the same work, with the same number of threads.

Each side prefills distinct random prompts and generates a fixed number of tokens, with no prefix
reuse. trtstack is timed through its Python executor, sampling included; llama-batched-bench times
its model calls alone. llama.cpp tries each of its settings once on each workload, and keeps the
fastest. Then the two sides take turns, and each reports its median.
"""

import itertools
import json
import platform
import random
import re
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import trtstack.executor as trtllm
from trtstack import __version__, _executor
from trtstack.engine import Engine

PEER_SETTINGS = [
    ["--flash-attn", flash, "--ubatch-size", batch]
    for flash, batch in itertools.product(["on", "off"], ["128", "512"])
]
WARM_UP_TOKENS = 16  # as llama-batched-bench does


@dataclass(frozen=True)
class Workload:
    requests: int
    input_tokens: int
    output_tokens: int

    @classmethod
    def parse(cls, text: str) -> "Workload":
        match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)/([1-9]\d*)", text)
        if not match:
            raise ValueError(f"{text!r} is not REQUESTSxINPUT/OUTPUT, such as 16x128/128")
        return cls(*map(int, match.groups()))

    def __str__(self) -> str:
        return f"{self.requests} x {self.input_tokens}/{self.output_tokens}"


class Trtstack:
    def __init__(self, engine: Engine, threads: int) -> None:
        config = trtllm.ExecutorConfig(
            num_threads=threads, kv_cache_config=trtllm.KvCacheConfig(enable_block_reuse=False)
        )
        self.executor = trtllm.Executor(engine.path, trtllm.ModelType.DECODER_ONLY, config)
        self.vocabulary = range(engine.vocab_size)
        self.random = random.Random(0)

    def seconds(self, workload: Workload) -> float:
        self._run(Workload(1, WARM_UP_TOKENS, 1))
        return self._run(workload)

    def _run(self, workload: Workload) -> float:
        output = trtllm.OutputConfig(exclude_input_from_output=True)
        requests = [
            trtllm.Request(
                self.random.choices(self.vocabulary, k=workload.input_tokens),
                workload.output_tokens,
                output_config=output,
            )
            for _ in range(workload.requests)
        ]
        start = time.perf_counter()
        answers = self.executor.await_responses(self.executor.enqueue_requests(requests))
        seconds = time.perf_counter() - start
        for [response] in answers:
            if response.has_error():
                raise click.ClickException(f"{workload} failed: {response.error_msg}")
            if len(response.result.output_token_ids[0]) != workload.output_tokens:
                raise click.ClickException(f"{workload} stopped early")
        return seconds


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    model: Path
    threads: int

    def seconds(self, workload: Workload, settings: list[str]) -> float:
        options = {
            "--model": self.model,
            "--threads": self.threads,
            "--threads-batch": self.threads,
            "--ctx-size": workload.requests * (workload.input_tokens + workload.output_tokens),
            "-npl": workload.requests,
            "-npp": workload.input_tokens,
            "-ntg": workload.output_tokens - 1,  # steps after the prefill, which gives one token
            "--output-format": "jsonl",
        }
        command = [self.program.absolute(), *map(str, itertools.chain(*options.items())), *settings]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        # Not parsed as JSON: with no decode steps, the line holds a bare nan.
        total = re.search(r'"t": ([\d.]+)', run.stdout)
        if run.returncode != 0 or not total:
            raise click.ClickException(f"{self.program} gave no timing:\n{run.stderr[-1000:]}")
        return float(total[1])


def compare(ours: Trtstack, peer: LlamaCpp, workload: Workload, repeats: int) -> dict[str, Any]:
    trials = [(peer.seconds(workload, settings), settings) for settings in PEER_SETTINGS]
    fastest, settings = min(trials)
    our_times, peer_times = [ours.seconds(workload)], [fastest]
    for _ in range(repeats - 1):
        peer_times.append(peer.seconds(workload, settings))
        our_times.append(ours.seconds(workload))
    return {
        "workload": str(workload),
        "trtstack_seconds": our_times,
        "llama_cpp_seconds": peer_times,
        "llama_cpp_settings": " ".join(settings),
        "llama_cpp_trials": {" ".join(tried): seconds for seconds, tried in trials},
    }


def table_row(result: dict[str, Any]) -> str:
    ours = statistics.median(result["trtstack_seconds"])
    peer = statistics.median(result["llama_cpp_seconds"])
    return (
        f"| {result['workload']} | {ours:.2f} | {peer:.2f} | {peer / ours:.2f}x "
        f"| `{result['llama_cpp_settings']}` |"
    )


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return name[1] if name else platform.machine()


def open_cpu_engine(path: str) -> Engine:
    engine = Engine.open(path)
    if engine.target != "cpu":
        raise ValueError(f"{path} is built for {engine.target}, not cpu")
    return engine


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("engine", type=open_cpu_engine)
@click.argument("llama_batched_bench", type=FILE)
@click.argument("gguf", type=FILE)
@click.option("--threads", type=click.IntRange(1), default=lambda: _executor.cpu_info()["threads"])
@click.option("--repeats", type=click.IntRange(1), default=3)
@click.option(
    "--workload",
    "workloads",
    type=Workload.parse,
    metavar="REQUESTSxINPUT/OUTPUT",
    multiple=True,
    default=["1x128/128", "1x1024/1", "16x128/128"],
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write every timing here.",
)
def main(
    engine: Engine,
    llama_batched_bench: Path,
    gguf: Path,
    threads: int,
    repeats: int,
    workloads: list[Workload],
    json_path: Path | None,
) -> None:
    if json_path and not json_path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {json_path.parent}", param_hint="--json")
    ours, peer = Trtstack(engine, threads), LlamaCpp(llama_batched_bench, gguf, threads)
    report: dict[str, Any] = {
        "processor": processor_name(),
        "threads": threads,
        "kernels": _executor.cpu_info()["kernels"],
        "version": __version__,
        "model": engine.config["source"]["model"],
        "qformat": engine.qformat,
        "gguf": gguf.name,
        "results": [],
    }
    print("{model} {qformat} against {gguf}; {processor}, {threads} threads\n".format(**report))
    print("| Requests x input/output | trtstack, s | llama.cpp, s | Speed-up | llama.cpp's best |")
    print("|---|---|---|---|---|", flush=True)
    with ours.executor:
        for workload in workloads:
            report["results"].append(compare(ours, peer, workload, repeats))
            print(table_row(report["results"][-1]), flush=True)
            if json_path:
                json_path.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
