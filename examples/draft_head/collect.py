"""Has a cpu engine answer questions, and saves its hidden states for train.py.

python examples/draft_head/collect.py ENGINE states.safetensors [--questions FILE]
"""

import argparse
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from trtstack import LLM, SamplingParams
from trtstack.engine import Engine
from trtstack.executor.tracing import trace

OPENINGS = (
    *("What is", "What are", "How do I", "How does", "Why", "Explain", "Describe", "Can you"),
    *("Write a", "Write a short", "Write a Python function", "Give me", "List", "Tell me about"),
    *("Suggest", "Compare", "I need", "Solve"),
)


def invent_questions(llm: LLM, count: int) -> list[str]:
    """The model goes on from the first words of a user's turn."""
    mark = "<question>"
    before = llm.chat_prompt([{"role": "user", "content": mark}])["prompt"].partition(mark)[0]
    openings = list(islice(cycle(OPENINGS), count))
    settings = [SamplingParams(temperature=0.9, max_tokens=32, seed=i) for i in range(count)]
    results = llm.generate([before + opening for opening in openings], settings)
    return [
        (opening + result.outputs[0].text).partition("\n")[0]
        for opening, result in zip(openings, results, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("output")
    parser.add_argument("--questions", type=Path, help="one a line; best, those of your own users")
    parser.add_argument("--count", type=int, default=1300, help="of questions to invent otherwise")
    parser.add_argument("--max-tokens", type=int, default=192)
    args = parser.parse_args()

    with LLM(args.engine) as llm:
        given = args.questions and args.questions.read_text().splitlines()
        prompts = [
            llm.chat_prompt([{"role": "user", "content": question}])["prompt_token_ids"]
            for question in given or invent_questions(llm, args.count)
        ]
    depth = Engine.open(args.engine).config["pretrained_config"]["num_hidden_layers"]
    layers = [2, depth // 2, depth - 3]  # EAGLE-3's usual choice
    tensors = {"layers": np.array(layers)}
    for i, one in enumerate(trace(args.engine, prompts, layers, args.max_tokens, temperature=0.6)):
        tensors[f"tokens.{i}"] = np.array(one.tokens)
        tensors[f"inputs.{i}"] = one.layer_inputs.clip(-6e4, 6e4).astype(np.float16)
        tensors[f"finals.{i}"] = one.final_states.astype(np.float16)
    save_file(tensors, args.output)


if __name__ == "__main__":
    main()
