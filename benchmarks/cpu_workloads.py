"""What the benchmarks of the cpu target share."""

import platform
import random
import re
import time
from dataclasses import dataclass
from pathlib import Path

import click

import trtstack.executor as trtllm
from trtstack.engine import Engine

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


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return name[1] if name else platform.machine()


def open_cpu_engine(path: str) -> Engine:
    engine = Engine.open(path)
    if engine.target != "cpu":
        raise ValueError(f"{path} is built for {engine.target}, not cpu")
    return engine
