"""Times OpenVINO GenAI for cpu_vs_peers.py, which runs this in OpenVINO's own environment.

Arguments: a GGUF file, the number of threads and the vocabulary's size. Each line of input is a
JSON object of `workload` and `settings`, and is answered by a line "seconds: 1.23".
"""

import functools
import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai


@functools.cache
def open_pipeline(gguf: str, threads: int, settings: str) -> Any:
    properties = json.loads(settings) | {"INFERENCE_NUM_THREADS": threads}
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB, so that it need not grow while it is timed
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = properties.pop("max_num_batched_tokens")
    return openvino_genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", properties)


def seconds(pipeline: Any, prompts: np.ndarray, output_tokens: int) -> float:
    config = openvino_genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True)
    inputs = [openvino.Tensor(prompt[None]) for prompt in prompts]
    start = time.perf_counter()
    results = pipeline.generate(inputs, [config] * len(inputs))
    elapsed = time.perf_counter() - start
    if [len(result.m_generation_ids[0]) for result in results] != [output_tokens] * len(inputs):
        raise SystemExit("a request stopped early")
    return elapsed


def main(gguf: str, threads: str, vocab_size: str) -> None:
    random = np.random.default_rng(0)
    warmed: set[str] = set()
    for line in sys.stdin:
        job = json.loads(line)
        requests, input_tokens, output_tokens = job["workload"]
        pipeline = open_pipeline(gguf, int(threads), json.dumps(job["settings"]))
        prompts = random.integers(int(vocab_size), size=(requests, input_tokens))
        if line not in warmed:  # it compiles kernels for each new shape
            seconds(pipeline, prompts, 2)
            warmed.add(line)
        print(f"seconds: {seconds(pipeline, prompts, output_tokens)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
