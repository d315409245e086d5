"""How a cpu engine's speed and memory go with the batch, the prompt and the context.

A cliff shows as a time a token that is higher than that of the size before it. With no ENGINE, this
builds one of Llama 3.2 1B's shape, in int4 with random weights.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from cpu_workloads import Trtstack, Workload, open_cpu_engine, processor_name

import trtstack.executor as trtllm
from trtstack import _executor
from trtstack.engine import Engine

ONE_BILLION = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
BATCHES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 31, 32, 33)
PROMPTS = (31, 32, 33, 127, 128, 129, 255, 256, 257)
DECODE_STEPS = 16


def run_trtstack(*arguments: str | Path) -> str:
    """In a process of its own, which keeps the builder out of the resident memory."""
    program = Path(sys.executable).with_name("trtstack")
    return subprocess.check_output([program, *arguments], text=True)


def build_one_billion(folder: Path) -> Engine:
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(ONE_BILLION))
    options = ["--target", "cpu", "--qformat", "int4", "--random-weights"]
    run_trtstack("build", folder / "model", "-o", folder / "1b-shape", *options)
    return Engine.open(folder / "1b-shape")


def stream(ours: Trtstack, requests: int, input_tokens: int) -> tuple[float, float]:
    """Seconds until every request has a token, and the median of the decode steps after that."""
    prompts = [ours.random.choices(ours.vocabulary, k=input_tokens) for _ in range(requests)]
    start = time.perf_counter()
    ids = ours.executor.enqueue_requests(
        [trtllm.Request(prompt, DECODE_STEPS, streaming=True) for prompt in prompts]
    )
    arrivals: list[float] = []
    while len(arrivals) < DECODE_STEPS:
        for response in ours.executor.await_responses(ids[-1]):
            if response.has_error():
                raise click.ClickException(response.error_msg)
            arrivals += [time.perf_counter()] * len(response.result.output_token_ids[0])
    for other in ids[:-1]:
        ours.executor.await_responses(other)
    steps = [later - earlier for earlier, later in zip(arrivals, arrivals[2:], strict=False)]
    return arrivals[0] - start, statistics.median(steps) / 2


def peak_resident_bytes() -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if not match:
        raise click.ClickException("the system does not report peak resident memory")
    return 1024 * int(match[1])


def print_context(ours: Trtstack, engine: Engine, context: int) -> None:
    first, step = stream(ours, 1, context - DECODE_STEPS)
    weights = sum(engine.rank_bytes)
    sizes = json.loads(run_trtstack("inspect", engine.path, "--json"))["sizes"]
    kv = context * sizes["kv_bytes_per_token"]
    peak = peak_resident_bytes()
    print(f"A context of {context}: first token in {first:.2f} s, then {1e3 * step:.1f} ms each")
    print(
        f"Peak resident memory {peak / 1e6:.0f} MB: weights {weights / 1e6:.0f}, "
        f"KV {kv / 1e6:.0f}, and {(peak - weights - kv) / 1e6:.0f} for the rest, Python included",
        flush=True,
    )


def print_sizes(ours: Trtstack) -> None:
    print("\n| Requests decoding | ms a step | ms a token |\n|---|---|---|")
    for batch in BATCHES:
        step = 1e3 * stream(ours, batch, 2)[1]
        print(f"| {batch} | {step:.1f} | {step / batch:.2f} |", flush=True)
    print("\n| Prompt tokens | ms | ms a token |\n|---|---|---|")
    for length in PROMPTS:
        prefill = 1e3 * min(ours.seconds(Workload(1, length, 1)) for _ in range(2))
        print(f"| {length} | {prefill:.0f} | {prefill / length:.2f} |", flush=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("engine", type=open_cpu_engine, required=False)
@click.option("--threads", type=click.IntRange(1), default=lambda: _executor.cpu_info()["threads"])
@click.option("--context", type=click.IntRange(2 * DECODE_STEPS), default=8192)
def main(engine: Engine | None, threads: int, context: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        engine = engine or build_one_billion(Path(folder))
        print(f"{engine.path.name} in {engine.qformat}; {processor_name()}, {threads} threads\n")
        ours = Trtstack(engine, threads)
        with ours.executor:
            ours.seconds(Workload(1, 1, 1))
            print_context(ours, engine, context)
            print_sizes(ours)


if __name__ == "__main__":
    main()
