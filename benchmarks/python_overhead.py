"""The processor time that Python spends on each generated token, and the rate that this allows.

    python benchmarks/python_overhead.py

The model is a one-layer Llama with random weights and SmolLM2's tokenizer. Only Python's threads
are timed, so the model's own speed does not count.
"""

import asyncio
import json
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download

import trtstack.executor as trtllm
from trtstack import LLM, SamplingParams
from trtstack_builder import BuildOptions, build_engine

REQUESTS = 128
TOKENS = 128  # in each prompt, and in each output
PROMPTS = [list(range(start, start + TOKENS)) for start in range(1000, 1000 + REQUESTS)]
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 2 * TOKENS,
}


def build(folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(MODEL))
    shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"), folder)
    options = BuildOptions(qformat="int8", random_weights=True, max_batch_size=REQUESTS)
    return build_engine(folder, folder / "engine", options).path


def python_seconds() -> float:
    idents = [thread.ident for thread in threading.enumerate() if thread.ident]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in idents)


def report(name: str, work: Callable[[], object]) -> None:
    start = python_seconds()
    work()
    per_token = (python_seconds() - start) / (REQUESTS * TOKENS)
    print(f"{name:36} {1e6 * per_token:5.1f} µs a token {1 / per_token:9,.0f} tokens/s")


def stream_from_executor(executor: trtllm.Executor) -> None:
    requests = [trtllm.Request(prompt, TOKENS, streaming=True) for prompt in PROMPTS]
    unfinished = len(executor.enqueue_requests(requests))
    while unfinished:
        unfinished -= sum(response.result.is_final for response in executor.await_responses())


async def stream_from_llm(llm: LLM, params: SamplingParams) -> None:
    async def read(prompt: list[int]) -> str:
        return "".join([d.outputs[0].text async for d in llm.generate_async(prompt, params)])

    await asyncio.gather(*map(read, PROMPTS))


def main() -> None:
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    with tempfile.TemporaryDirectory() as folder:
        engine = build(Path(folder))
        with trtllm.Executor(engine, executor_config=trtllm.ExecutorConfig(num_threads=1)) as e:
            report("Executor, streaming", lambda: stream_from_executor(e))
        with LLM(engine, num_threads=1) as llm:
            report("LLM.generate", lambda: llm.generate(PROMPTS, params))
            report("LLM.generate_async", lambda: asyncio.run(stream_from_llm(llm, params)))
            params.stop = ["\n\nUser:", "</answer>"]
            report(
                "LLM.generate_async, two stop strings",
                lambda: asyncio.run(stream_from_llm(llm, params)),
            )


if __name__ == "__main__":
    main()
