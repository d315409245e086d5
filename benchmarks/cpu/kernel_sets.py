"""How far each kernel set's predictions for an engine are from those of the fastest set.

python benchmarks/cpu/kernel_sets.py ENGINE avx2 portable
"""

import argparse
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import trtstack.executor as trtllm

TEXT = Path(__file__).parents[2] / "LICENSE"
TOKENS = 512


def log_probs(engine: Path, prompt: list[int], kernels: str) -> NDArray[np.float64]:
    os.environ["TRTSTACK_CPU_KERNELS"] = kernels
    output = trtllm.OutputConfig(return_context_logits=True)
    with trtllm.Executor(
        engine, trtllm.ModelType.DECODER_ONLY, trtllm.ExecutorConfig()
    ) as executor:
        request = executor.enqueue_request(trtllm.Request(prompt, 1, output_config=output))
        (response,) = executor.await_responses(request)
    logits = np.asarray(response.result.context_logits, np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("kernels", nargs="+")
    given = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(next(given.engine.rglob("tokenizer.json"))))
    prompt = tokenizer.encode(TEXT.read_text()).ids[:TOKENS]
    fastest = log_probs(given.engine, prompt, "")
    for kernels in given.kernels:
        other = log_probs(given.engine, prompt, kernels)
        divergence = (np.exp(fastest) * (fastest - other)).sum(axis=1).mean()
        print(f"{kernels}: same bits {np.array_equal(fastest, other)}, mean KL {divergence:.4f}")


if __name__ == "__main__":
    main()
