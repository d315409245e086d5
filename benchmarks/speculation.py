"""What speculation gains on a task that copies from its prompt, and costs on one that does not.

    python benchmarks/speculation.py [--engine DIR --draft-engine DIR] [--repeats N]

Without engines it builds SmolLM2-360M and SmolLM2-135M in int4, into the engine cache. Each run is
one stream on a fresh executor, so it includes all that adapting costs. Modes take turns, and each
one's quickest run counts. The output must be the same in all.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import trtstack.executor as trtllm
from trtstack import LLM, SamplingParams
from trtstack.llm.engine_cache import find_or_build_engine

PASSAGE = (
    "The lighthouse at Skerrow Point was built in 1847, after three ships had been lost on the "
    "reef in a single winter. Its first keeper, Thomas Hale, lived there for thirty years with his "
    "wife and their two daughters. Every evening he climbed the hundred and twelve steps to trim "
    "the wick, and every morning he polished the lens and wrote the weather in a green book. "
    "Supplies came by boat once a month, if the sea allowed it, and in bad years the family lived "
    "on fish and on the potatoes that they grew behind the wall. When the lamp was electrified, "
    "the cottage was sold to a painter, who found the green books in the attic and gave them to "
    "the museum in the town, where visitors can still read them today."
)
TASKS = {
    "edit a passage": (
        f"Repeat this passage word for word, but change 1847 to 1852.\n\n{PASSAGE}",
        SamplingParams(temperature=0, max_tokens=160),
    ),
    "write a story": (
        "Write a long story about a cartographer who maps a city that keeps changing.",
        SamplingParams(temperature=1, seed=0, max_tokens=160, ignore_eos=True),
    ),
}


@dataclass
class Run:
    seconds: float  # from the first token to the last
    tokens: list[int]
    drafts: trtllm.SpecDecodingStats


def run(engine: Path, request: trtllm.Request, speculation: trtllm.SpeculativeConfig | None) -> Run:
    config = trtllm.ExecutorConfig(speculative_config=speculation)
    with trtllm.Executor(engine, executor_config=config) as executor:
        request_id = executor.enqueue_request(request)
        results = [response.result for response in executor.await_responses(request_id)]
        start = time.perf_counter()
        while not results[-1].is_final:
            results += [response.result for response in executor.await_responses(request_id)]
        seconds = time.perf_counter() - start
        drafts = executor.get_latest_iteration_stats()[-1].spec_decoding_stats
    return Run(seconds, [t for result in results for t in result.output_token_ids[0]], drafts)


def built(size: str) -> Path:
    return find_or_build_engine(f"HuggingFaceTB/SmolLM2-{size}-Instruct", qformat="int4")


def request_for(llm: LLM, task: str) -> trtllm.Request:
    question, params = TASKS[task]
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    request = llm.prepare(prompt, params).request
    request.streaming = True
    return request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path)
    parser.add_argument("--draft-engine", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    engine = arguments.engine or built("360M")
    modes = {
        "plain": None,
        "lookup": trtllm.SpeculativeConfig(),
        "draft engine": trtllm.SpeculativeConfig(
            draft_engine=arguments.draft_engine or built("135M")
        ),
    }
    with LLM(engine) as llm:
        requests = {task: request_for(llm, task) for task in TASKS}

    print(f"{'task':16}{'drafts':14}{'tokens/s':>9}{'speed':>8}{'drafted':>9}{'accepted':>10}")
    for task, request in requests.items():
        runs: dict[str, list[Run]] = {mode: [] for mode in modes}
        for _ in range(arguments.repeats):
            for mode, speculation in modes.items():
                runs[mode].append(run(engine, request, speculation))
        plain = min(runs["plain"], key=lambda one: one.seconds)
        for mode in modes:
            if any(one.tokens != plain.tokens for one in runs[mode]):
                raise SystemExit(f"error: {mode} changed the output of '{task}'")
            best = min(runs[mode], key=lambda one: one.seconds)
            print(
                f"{task:16}{mode:14}{(len(best.tokens) - 1) / best.seconds:9.1f}"
                f"{plain.seconds / best.seconds:7.2f}x"
                f"{best.drafts.num_draft_tokens:9}{best.drafts.num_accepted_tokens:10}"
            )


if __name__ == "__main__":
    main()
