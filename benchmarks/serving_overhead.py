"""Each front end's throughput beside the bare executor's, under the same closed-loop load.

    python benchmarks/serving_overhead.py ENGINE

The client shares the machine with the engine, so it does as little as it can. Front ends take
turns in each round, and the median round counts.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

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


@contextlib.contextmanager
def openai_server(load: Load) -> Iterator[dict[str, Runner]]:
    async def ask(prompt: list[int], stream: bool) -> int:
        fields = {"prompt": prompt, "max_tokens": load.output_tokens, "temperature": 0}
        options = {"stream": stream, "stream_options": {"include_usage": True}, "ignore_eos": True}
        body = json.dumps(fields | options).encode()
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        reply = await reader.read()
        writer.close()
        _, found, rest = reply.rpartition(b'"completion_tokens":')
        if not found:
            raise RuntimeError(f"the server answered {reply[-500:]!r}")
        return int(rest.partition(b",")[0])

    async def ask_all(prompts: list[list[int]], stream: bool) -> int:
        async def user() -> int:
            return sum([await ask(prompt, stream) for prompt in waiting])

        waiting = iter(prompts)
        return sum(await asyncio.gather(*(user() for _ in range(load.concurrency))))

    def run(prompts: list[list[int]], stream: bool) -> int:
        return asyncio.run(ask_all(prompts, stream))

    command = [sys.executable, "-c", "from trtstack.cli import main; main()", "serve", load.engine]
    command += ["--port", "0", *(["--threads", str(load.threads)] if load.threads else [])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (ready := server.stdout.readline()):
                raise RuntimeError("the server did not start")
            address = urlsplit(ready.split()[-1])
            yield {
                "Server, whole replies": functools.partial(run, stream=False),
                "Server, streamed": functools.partial(run, stream=True),
            }
        finally:
            server.terminate()


FRONT_ENDS = [bare_executor, openai_server]  # the first is the baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--requests", type=int, default=16, help="in each round")
    parser.add_argument("--input-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    load = Load(args.engine, args.concurrency, args.output_tokens, args.threads)
    vocabulary, generator = range(Engine.open(args.engine).vocab_size), random.Random(0)

    def tokens_per_second(run: Runner, requests: int) -> float:
        prompts = [generator.choices(vocabulary, k=args.input_tokens) for _ in range(requests)]
        start = time.perf_counter()
        tokens = run(prompts)  # fresh prompts, so that no KV is reused
        if tokens != requests * load.output_tokens:
            raise RuntimeError(f"got {tokens} tokens for {requests} requests")
        return tokens / (time.perf_counter() - start)

    with contextlib.ExitStack() as stack:
        runners: dict[str, Runner] = {}
        for front_end in FRONT_ENDS:
            runners |= stack.enter_context(front_end(load))
        for run in runners.values():
            tokens_per_second(run, 1)  # warms up
        rounds = [
            [tokens_per_second(run, args.requests) for run in runners.values()]
            for _ in range(args.rounds)
        ]
    baseline = statistics.median(rates[0] for rates in rounds)
    for name, rates in zip(runners, zip(*rounds, strict=True), strict=True):
        rate, spread = statistics.median(rates), f"({min(rates):.0f} to {max(rates):.0f})"
        print(f"{name:28} {rate:8.1f} tokens/s {rate / baseline:7.1%}  {spread}")


if __name__ == "__main__":
    main()
