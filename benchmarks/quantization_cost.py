"""Measures each cpu format's size, build time and distance from the float32 model.

    python benchmarks/quantization_cost.py TEXT_FILE [--model NAME]

The text's first 6 x 512 tokens are run as separate prompts, and the second half of each is scored,
as llama.cpp's `llama-perplexity --kl-divergence` does.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import trtstack.executor as trtllm
from trtstack_builder import BuildOptions, build_engine

PROMPTS, LENGTH = 6, 512


def log_probabilities(engine: Path, prompts: list[list[int]]) -> np.ndarray:
    """[scored tokens, vocabulary]"""
    output_config = trtllm.OutputConfig(return_context_logits=True)
    rows = []
    with trtllm.Executor(
        engine, trtllm.ModelType.DECODER_ONLY, trtllm.ExecutorConfig()
    ) as executor:
        for prompt in prompts:
            request = trtllm.Request(prompt, 1, output_config=output_config)
            (response,) = executor.await_responses(executor.enqueue_request(request))
            rows.append(response.result.context_logits[LENGTH // 2 : -1])
    logits = np.concatenate(rows)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def read_prompts(engine: Path, text_file: Path) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(engine / "tokenizer.json"))
    ids = tokenizer.encode(text_file.read_text(encoding="utf-8-sig")).ids
    if len(ids) < PROMPTS * LENGTH:
        raise SystemExit(f"{text_file} has {len(ids)} tokens, but {PROMPTS * LENGTH} are needed")
    return [ids[start : start + LENGTH] for start in range(0, PROMPTS * LENGTH, LENGTH)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--qformats", nargs="+", default=["full_prec", "int8", "fp8", "int4"])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        engine = build_engine(
            arguments.model, Path(folder) / "engine", BuildOptions(dtype="float32")
        ).path
        prompts = read_prompts(engine, arguments.text_file)
        expected = log_probabilities(engine, prompts)
        print(
            "| Format | Size, MB | Build, CPU s | Mean KL | Same top token |\n|---|---|---|---|---|"
        )
        for qformat in arguments.qformats:
            start = time.process_time()
            build_engine(arguments.model, engine, BuildOptions(qformat=qformat))
            seconds = time.process_time() - start
            megabytes = sum(path.stat().st_size for path in engine.iterdir()) / 1e6
            actual = log_probabilities(engine, prompts)
            divergence = (np.exp(expected) * (expected - actual)).sum(axis=1).mean()
            agreement = (actual.argmax(axis=1) == expected.argmax(axis=1)).mean()
            cells = f"{megabytes:.1f} | {seconds:.1f} | {divergence:.4f} | {agreement:.1%}"
            print(f"| `{qformat}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
