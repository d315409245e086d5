"""What a draft head gains or costs for one stream, on questions that it was not trained on.

    python benchmarks/draft_head.py ENGINE ENGINE_WITH_HEAD [--temperature T] [--repeats N]

The engines take turns at each question, and the quickest run of each counts. Answers must be the
same. For a head that is never accepted, reverse the rows of its lm_head.weight, and give
--ban-trigrams, which leaves prompt lookup nothing to find.
"""

import argparse
from dataclasses import dataclass

import trtstack.executor as trtllm
from trtstack import LLM, SamplingParams

QUESTIONS = [
    "My sourdough loaf came out dense. Where might I have gone wrong?",
    "In a few paragraphs, summarize the causes of the First World War.",
    "Implement binary search over a sorted list in Python, with comments.",
    "A train covers 180 km in 2.5 hours. Work out its average speed, step by step.",
    "Draft an email to my landlord about a leaking kitchen tap.",
    "Invent a bedtime story about a cartographer whose city keeps changing.",
    "Is it better to rent or to buy a home? Weigh up both.",
    "Plan three days in Lisbon for someone who likes food and history.",
]


@dataclass(order=True)
class Run:
    seconds: float  # from the first token to the last
    tokens: list[int]
    steps: int  # after the first token


def run(executor: trtllm.Executor, request: trtllm.Request) -> Run:
    [response] = executor.await_responses(executor.enqueue_request(request))
    metrics, tokens = response.result.request_perf_metrics, response.result.output_token_ids[0]
    times = metrics.timing_metrics
    seconds = (times.last_token_time - times.first_token_time).total_seconds()
    accepted = metrics.speculative_decoding.total_accepted_draft_tokens
    return Run(seconds, tokens, len(tokens) - 1 - accepted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs=2)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--ban-trigrams", action="store_true", help="that would come twice")
    args = parser.parse_args()
    params = SamplingParams(temperature=args.temperature, seed=0, max_tokens=args.max_tokens)
    params.no_repeat_ngram_size = 3 if args.ban_trigrams else None

    with LLM(args.engines[0]) as llm:
        prompts = [llm.chat_prompt([{"role": "user", "content": each}]) for each in QUESTIONS]
        requests = [llm.prepare(prompt, params).request for prompt in prompts]

    pairs, config = [], trtllm.ExecutorConfig(num_threads=args.threads)
    plain, drafting = (trtllm.Executor(each, executor_config=config) for each in args.engines)
    with plain, drafting:
        for question, request in zip(QUESTIONS, requests, strict=True):
            request.streaming, request.output_config.return_perf_metrics = False, True
            turns = [
                [run(each, request) for each in (plain, drafting)] for _ in range(args.repeats)
            ]
            pairs.append([min(runs) for runs in zip(*turns, strict=True)])
            if pairs[-1][0].tokens != pairs[-1][1].tokens:
                raise SystemExit(f"error: the head changed the answer to '{question}'")

    def report(name: str, some: list[list[Run]]) -> None:
        tokens, steps = sum(len(b.tokens) - 1 for _, b in some), sum(b.steps for _, b in some)
        before, after = (sum(pair[i].seconds for pair in some) for i in (0, 1))
        rates = f"{tokens / before:9.1f}{tokens / after:11.1f}"
        print(f"{name:32.30}{rates}{before / after:8.3f}x{tokens / steps:15.2f}")

    print(f"{'tokens/s':32}{'plain':>9}{'with head':>11}{'speed':>9}{'tokens a step':>15}")
    for question, pair in zip(QUESTIONS, pairs, strict=True):
        report(question, [pair])
    report("all", pairs)


if __name__ == "__main__":
    main()
