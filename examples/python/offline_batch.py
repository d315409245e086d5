"""Answers several questions in one batch.

python examples/python/offline_batch.py ENGINE_OR_MODEL
"""

import argparse

from trtstack import LLM, SamplingParams

QUESTIONS = [
    "What is the capital of France?",
    "Which planet is the largest in the solar system?",
    "Name one primary colour.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers several questions in one batch.")
    parser.add_argument("model", help="an engine, a checkpoint folder or a hub name")
    model = parser.parse_args().model

    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with LLM(model) as llm:
        results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=32))
    for question, result in zip(QUESTIONS, results, strict=True):
        print(f"Q: {question}\nA: {result.outputs[0].text}\n")


if __name__ == "__main__":
    main()
