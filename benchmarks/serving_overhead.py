"""Each front end's throughput beside the bare executor's, under the same closed-loop load.

    python benchmarks/serving_overhead.py ENGINE [--tritonserver PROGRAM]

The client shares the machine with the engine, so it does as little as it can. Front ends take
turns in each round, and the median round counts. Processor time is that of this process and all of
its descendants; with a tiny engine and --threads 1, it shows what a front end costs for a token.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import trtstack.executor as trtllm
from trtstack.engine import Engine


@dataclass(frozen=True)
class Load:
    engine: str
    concurrency: int
    output_tokens: int
    threads: int | None


# Answers every prompt, `Load.concurrency` at a time, and returns the number of tokens generated.
Runner = Callable[[list[list[int]]], int]


@contextlib.contextmanager
def bare_executor(load: Load) -> Iterator[dict[str, Runner]]:
    def run(prompts: list[list[int]]) -> int:
        config = trtllm.OutputConfig(exclude_input_from_output=True)
        waiting = [trtllm.Request(p, load.output_tokens, output_config=config) for p in prompts]
        running = tokens = 0
        while waiting or running:
            room = load.concurrency - running
            running += len(executor.enqueue_requests(waiting[:room]))
            del waiting[:room]
            for response in executor.await_responses():
                tokens += len(response.result.output_token_ids[0])
                running -= 1
        return tokens

    config = trtllm.ExecutorConfig(num_threads=load.threads)
    with trtllm.Executor(load.engine, executor_config=config) as executor:
        yield {"Bare executor": run}


async def post(port: int, route: str, fields: dict[str, object]) -> bytes:
    body = json.dumps(fields).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        b"POST %b HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
        % (route.encode(), len(body), body)
    )
    reply = await reader.read()
    writer.close()
    return reply


def runners_of(
    name: str, load: Load, ask: Callable[[list[int], bool], Awaitable[int]]
) -> dict[str, Runner]:
    async def ask_all(prompts: list[list[int]], stream: bool) -> int:
        async def user() -> int:
            return sum([await ask(prompt, stream) for prompt in waiting])

        waiting = iter(prompts)
        return sum(await asyncio.gather(*(user() for _ in range(load.concurrency))))

    return {
        f"{name}, whole replies": lambda prompts: asyncio.run(ask_all(prompts, stream=False)),
        f"{name}, streamed": lambda prompts: asyncio.run(ask_all(prompts, stream=True)),
    }


def trtstack(subcommand: str, load: Load, *flags: str) -> list[str]:
    threads = ["--threads", str(load.threads)] if load.threads else []
    return [sys.executable, "-m", "trtstack", subcommand, load.engine, *flags, *threads]


@contextlib.contextmanager
def openai_server(load: Load) -> Iterator[dict[str, Runner]]:
    async def ask(prompt: list[int], stream: bool) -> int:
        fields = {"prompt": prompt, "max_tokens": load.output_tokens, "temperature": 0}
        options = {"stream": stream, "stream_options": {"include_usage": True}, "ignore_eos": True}
        reply = await post(port, "/v1/completions", fields | options)
        return sum(map(int, re.findall(rb'"completion_tokens":(\d+)', reply)))

    command = trtstack("serve", load, "--port", "0")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (ready := server.stdout.readline()):
                raise RuntimeError("the server did not start")
            port = int(ready.rpartition(":")[2])
            yield runners_of("Server", load, ask)
        finally:
            server.terminate()


@contextlib.contextmanager
def triton(load: Load, program: str) -> Iterator[dict[str, Runner]]:
    async def ask(prompt: list[int], stream: bool) -> int:
        fields = {"input_ids": prompt, "input_lengths": len(prompt), "streaming": stream}
        options = {"request_output_len": load.output_tokens, "exclude_input_in_output": True}
        route = f"/v2/models/tensorrt_llm/generate{'_stream' if stream else ''}"
        reply = await post(port, route, fields | options)
        return sum(map(int, re.findall(rb'"sequence_length":(\d+)', reply)))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as repository:
        printed = subprocess.check_output(
            trtstack("triton", load, "-o", repository, "--decoupled"), text=True
        )
        flags = [f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
        command = [program, *shlex.split(printed)[1:], *flags, "--log-info=false"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                while not is_listening(port):
                    if server.poll() is not None:
                        raise RuntimeError("Triton did not start")
                    time.sleep(0.1)
                yield runners_of("Triton", load, ask)
            finally:
                server.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def processor_seconds(process: Path = Path("/proc/self")) -> float:
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    children = " ".join(path.read_text() for path in process.glob("task/*/children")).split()
    own = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return own + sum(processor_seconds(Path("/proc", child)) for child in children)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--requests", type=int, default=16, help="in each round")
    parser.add_argument("--input-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tritonserver", help="such as build/triton/bin/tritonserver")
    args = parser.parse_args()
    load = Load(args.engine, args.concurrency, args.output_tokens, args.threads)
    vocabulary, generator = range(Engine.open(args.engine).vocab_size), random.Random(0)

    def measure(run: Runner, requests: int) -> tuple[float, float]:
        """Tokens a second, and processor seconds a token."""
        prompts = [generator.choices(vocabulary, k=args.input_tokens) for _ in range(requests)]
        used, start = processor_seconds(), time.perf_counter()
        tokens = run(prompts)  # fresh prompts, so that no KV is reused
        if tokens != requests * load.output_tokens:
            raise RuntimeError(f"got {tokens} tokens for {requests} requests")
        return tokens / (time.perf_counter() - start), (processor_seconds() - used) / tokens

    with contextlib.ExitStack() as stack:
        runners: dict[str, Runner] = {}
        runners |= stack.enter_context(bare_executor(load))  # the first is the baseline
        runners |= stack.enter_context(openai_server(load))
        if args.tritonserver:
            runners |= stack.enter_context(triton(load, args.tritonserver))
        for run in runners.values():
            measure(run, 1)  # warms up
        rounds = [
            [measure(run, args.requests) for run in runners.values()] for _ in range(args.rounds)
        ]
    baseline = statistics.median(results[0][0] for results in rounds)
    for name, results in zip(runners, zip(*rounds, strict=True), strict=True):
        rates, costs = zip(*results, strict=True)
        cost = f"{1e6 * statistics.median(costs):6.0f} µs of processor a token"
        rate, spread = statistics.median(rates), f"({min(rates):.0f} to {max(rates):.0f})"
        print(f"{name:28} {rate:8.1f} tokens/s {rate / baseline:7.1%} {cost}  {spread}")


if __name__ == "__main__":
    main()
