"""Times one stream's speculative step, on a Llama-3.1-8B-shaped engine with an EAGLE-3 head.

The weights are random, so no draft is accepted. The speed-up is what the measured cost would give
if each draft were accepted with the stated chance. The goals are for one H100.
"""

import argparse
import os
import tempfile
from pathlib import Path

from whole_model import CONFIG, DECODE_PROMPT, generate, report

import trtstack.executor as trtllm
from trtstack_builder import BuildOptions, build_engine

HEAD = CONFIG.with_name("llama-3.1-8b-eagle3.json")
CHANCE, SPEED_UP_GOAL, MOST_IDLE_COST = 0.7, 2.2, 0.03
DRAFT_LENGTHS = (3, 5)


def step_seconds(engine: Path, speculation: trtllm.SpeculativeConfig | None, tokens: int) -> float:
    config = trtllm.ExecutorConfig(speculative_config=speculation)
    with trtllm.Executor(engine, executor_config=config) as executor:
        generate(executor, 1, DECODE_PROMPT, tokens // 16 + 2)
        [result] = generate(executor, 1, DECODE_PROMPT, tokens)[1]
    metrics = result.request_perf_metrics
    seconds = metrics.timing_metrics.last_token_time - metrics.timing_metrics.first_token_time
    steps = tokens - 1 - metrics.speculative_decoding.total_accepted_draft_tokens
    return seconds.total_seconds() / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=CONFIG, help="a config.json")
    parser.add_argument("--head", type=Path, default=HEAD, help="likewise")
    parser.add_argument("--qformat", default="fp8")
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    os.environ["TRTSTACK_CANDIDATES"] = "none"

    with tempfile.TemporaryDirectory() as scratch:

        def build(name: str, head: Path | None) -> Path:
            options = BuildOptions(
                "cuda", qformat=args.qformat, random_weights=True, draft_head=head
            )
            return build_engine(args.model, Path(scratch, name), options).path

        plain = step_seconds(build("plain", None), None, args.tokens)
        engine, label = build("drafting", args.head), f"8B {args.qformat} with EAGLE-3"
        extra = step_seconds(engine, None, args.tokens) / plain - 1
        goal = f"under {MOST_IDLE_COST:.0%}"
        report(f"{label}, never accepted", f"{extra:+.1%}", "", goal, extra < MOST_IDLE_COST)
        for length in DRAFT_LENGTHS:
            forced = trtllm.SpeculativeConfig(max_draft_len=length, adaptive=False)
            cost = step_seconds(engine, forced, args.tokens) / plain
            gain = sum(CHANCE**depth for depth in range(length + 1)) / cost
            measured = (
                f"{cost:.2f} plain steps of {1e3 * plain:.2f} ms: {gain:.2f}x at {CHANCE:.0%}"
            )
            figure = f"{label}, a step of {length} drafts"
            report(figure, measured, "", f"{SPEED_UP_GOAL}x", gain >= SPEED_UP_GOAL)


if __name__ == "__main__":
    main()
