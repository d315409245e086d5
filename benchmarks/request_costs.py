"""What a request's long lists cost a step, and the memory that responses and old prompts take.

    python benchmarks/request_costs.py

The models are tiny Llamas with random weights, so that the executor's own costs show. Each figure
for memory comes from a new process.
"""

import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import trtstack.executor as trtllm

VOCABULARY = 16384
STEPS = 500


def build(folder: Path, **sizes: int) -> Path:
    from trtstack_builder import BuildOptions, build_engine  # which the other processes do without

    model = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 131072,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model | sizes))
    options = BuildOptions(qformat="int8", random_weights=True)
    return build_engine(folder, folder / "engine", options).path


def open_executor(engine: Path) -> trtllm.Executor:
    config = trtllm.ExecutorConfig(num_threads=1, max_num_tokens=32)  # few activations
    return trtllm.Executor(engine, executor_config=config)


def resident_megabytes(field: str = "VmRSS") -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1000


def step_microseconds(executor: trtllm.Executor, **lists: Any) -> float:
    sampling = trtllm.SamplingConfig(min_tokens=STEPS)
    request_id = executor.enqueue_request(
        trtllm.Request([1], STEPS, sampling_config=sampling, **lists)
    )
    start = time.process_time()
    [response] = executor.await_responses(request_id)
    return (time.process_time() - start) / response.result.decoding_iter * 1e6


def time_lists(engine: Path) -> None:
    kinds: dict[str, Callable[[list[int]], object]] = {
        "end_ids": list,
        "logit_bias": lambda ids: dict.fromkeys(ids, -1.0),
        "stop_words": lambda ids: [[token, 0, 0] for token in ids],
        "bad_words": lambda ids: [[0, token] for token in ids],
    }
    with open_executor(engine) as executor:
        favoured = {"logit_bias": {0: 100.0}}  # so that every word nearly matches
        print(f"no list: {step_microseconds(executor, **favoured):.0f} us a step")
        for name, make in kinds.items():
            for count in (410, 4096):
                ids = list(range(1, count + 1))
                orders = (ids, ids[::-1], random.Random(0).sample(ids, count))
                times = [step_microseconds(executor, **favoured | {name: make(o)}) for o in orders]
                shown = ", ".join(f"{value:.0f}" for value in times)
                print(f"{count} {name}, ascending, descending and shuffled: {shown} us a step")


def peak_of_responses(engine: Path, request: trtllm.Request) -> float:
    with open_executor(engine) as executor:
        before = resident_megabytes()
        executor.enqueue_request(request)
    executor.await_responses()
    return resident_megabytes("VmHWM") - before


def memory_of_old_prompts(engine: Path) -> str:
    with open_executor(engine) as executor:
        before = resident_megabytes()

        def after(lengths: list[int]) -> float:
            for length in lengths:
                request = trtllm.Request(random.choices(range(VOCABULARY), k=length), 1)
                executor.await_responses(executor.enqueue_request(request))
            time.sleep(1)  # blocks go back a few at a time
            return resident_megabytes() - before

        short, long = after([64] * 32), after([1536])
    return (
        f"2 GiB of short prompts leave {short:.0f} MB; then one of 1.5 GiB peaks at "
        f"{resident_megabytes('VmHWM') - before:.0f} MB and leaves {long:.0f} MB"
    )


def in_new_process(function: Callable[..., object], *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure_responses(engine: Path) -> None:
    requests = {
        f"an uncollected stream of {length} tokens with log-probabilities, {kind}": trtllm.Request(
            [1],
            length,
            streaming=True,
            output_config=trtllm.OutputConfig(return_log_probs=True),
            return_all_generated_tokens=kind == "resent",
        )
        for kind in ("sent once", "resent")
        for length in (4096, 8192, 16384)
    }
    for count in (1, 64):
        requests[f"20 MB of context logits, n = {count}"] = trtllm.Request(
            [1] * 305,
            1,
            sampling_config=trtllm.SamplingConfig(num_return_sequences=count),
            output_config=trtllm.OutputConfig(return_context_logits=True),
        )
    for name, request in requests.items():
        print(f"{name}: {in_new_process(peak_of_responses, engine, request):.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        engine = build(Path(folder) / "narrow")
        time_lists(engine)
        measure_responses(engine)
        wide = build(Path(folder) / "wide", num_attention_heads=1024, head_dim=256)  # 1 MiB a token
        print(in_new_process(memory_of_old_prompts, wide))


if __name__ == "__main__":
    main()
