"""What LoRA adapters cost a `cpu` engine, and whether many of them keep to the caches' bounds.

    python benchmarks/adapters.py ENGINE

16 requests run with no adapter, and then each with its own of rank 16, in turns. Prompts differ and
reuse is off, so both do the same work. The adapters are random, and already in the pool.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import trtstack.executor as trtllm
from trtstack.adapters.record import Record
from trtstack.engine.held_files import HeldFiles

REQUESTS, RANK = 16, 16
MODULES = {"q and v": ("q_proj", "v_proj"), "every matrix": ("_proj",)}
MIB = 1 << 20


def save_adapters(engine: Path, folder: Path, endings: tuple[str, ...]) -> list[Path]:
    shapes, random = Record(HeldFiles(engine)).base.shapes, np.random.default_rng(0)
    folders = [folder / str(index) for index in range(REQUESTS)]
    for own in folders:
        tensors = {}
        for name, (outputs, inputs) in shapes.items():
            if (module := name.removesuffix(".weight")).endswith(endings):
                for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                    values = 0.02 * (random.random(shape, np.float32) - 0.5)
                    tensors[f"base_model.model.{module}.lora_{factor}.weight"] = values
        own.mkdir(parents=True)
        save_file(tensors, own / "adapter_model.safetensors")
        (own / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK}))
    return folders


def run(
    executor: trtllm.Executor, adapters: list[Path] | list[None], prompt: int, output: int
) -> tuple[float, float]:
    """The seconds in all, and those of the median step in which every request decodes."""
    random = np.random.default_rng(0)
    requests = [
        trtllm.Request(
            random.integers(executor.limits.vocab_size, size=prompt),
            output,
            lora_config=adapter and trtllm.LoraConfig(0, path=adapter),
        )
        for adapter in adapters
    ]
    start = time.perf_counter()
    for request_id in executor.enqueue_requests(requests):
        assert executor.await_responses(request_id)[0].result.is_final
    seconds = time.perf_counter() - start
    steps = [
        step.iter_latency_ms / 1000
        for step in executor.get_latest_iteration_stats()
        if step.inflight_batching_stats.num_gen_requests == len(adapters)
    ]
    return seconds, statistics.median(steps or [0])


def compare(options: argparse.Namespace, kinds: dict[str, list[Path]]) -> None:
    config = trtllm.ExecutorConfig(
        kv_cache_config=trtllm.KvCacheConfig(enable_block_reuse=False), num_threads=options.threads
    )
    cases: dict[str, list[Path] | list[None]] = {"no adapter": [None] * REQUESTS, **kinds}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    with trtllm.Executor(options.engine, executor_config=config) as executor:
        for adapters in cases.values():
            run(executor, adapters, 1, 1)
        for _ in range(options.rounds):
            for name, adapters in cases.items():
                times[name].append(run(executor, adapters, options.input_len, options.output_len))
    base_seconds, base_step = np.median(times["no adapter"], axis=0)
    for name, found in times.items():
        seconds, step = np.median(found, axis=0)
        print(
            f"{name:>12}: {REQUESTS * options.output_len / seconds:6.1f} tokens/s "
            f"({base_seconds / seconds:4.0%}); decoding alone {REQUESTS / step:6.1f} "
            f"({base_step / step:4.0%})"
        )


def crowd(options: argparse.Namespace, originals: list[Path], folder: Path) -> None:
    """A request for each of many adapters, all queued at once. A copy counts as another."""
    folders = [
        shutil.copytree(originals[i % REQUESTS], folder / str(i), copy_function=os.link)
        for i in range(options.registered)
    ]
    bounds = trtllm.PeftCacheConfig(host_cache_size=128 * MIB, device_cache_size=128 * MIB)
    config = trtllm.ExecutorConfig(
        kv_cache_config=trtllm.KvCacheConfig(enable_block_reuse=False),
        peft_cache_config=bounds,
        num_threads=options.threads,
    )
    with trtllm.Executor(options.engine, executor_config=config) as executor:
        run(executor, [None] * REQUESTS, 1, 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        requests = [
            trtllm.Request([1], 1, lora_config=trtllm.LoraConfig(0, path=each)) for each in folders
        ]
        start, stats = time.perf_counter(), []
        for request_id in executor.enqueue_requests(requests):
            assert executor.await_responses(request_id)[0].result.is_final
            stats += [step.peft_cache_stats for step in executor.get_latest_iteration_stats()]
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(
        f"{len(folders)} adapters, {(time.perf_counter() - start) / len(folders) * 1000:.0f} ms "
        f"each: at most {max(each.host_bytes for each in stats) / MIB:.0f} MiB on the host and "
        f"{max(each.device_bytes for each in stats) / MIB:.0f} in the pool, of 128 each; the "
        f"process grew by {grown / 1024:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="0 leaves the comparison out")
    parser.add_argument("--registered", type=int, default=1000, help="0 leaves the bounds out")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kinds = {
            name: save_adapters(options.engine, Path(scratch, name), endings)
            for name, endings in MODULES.items()
        }
        if options.registered:  # first, while the process's peak is low
            crowd(options, kinds["every matrix"], Path(scratch, "copies"))
        if options.rounds:
            compare(options, kinds)


if __name__ == "__main__":
    main()
