"""Times the first token of a chat's second turn, with its first turn cached and without.

The tokens are random. Both second turns must give the same answer.
"""

import random
import time

import click

import trtstack.executor as trtllm
from trtstack.engine import Engine


def answer(
    executor: trtllm.Executor, prompt: list[int], count: int, salt: str
) -> tuple[trtllm.Result, float]:
    output = trtllm.OutputConfig(return_log_probs=True)
    request = trtllm.Request(prompt, count, output_config=output, cache_salt=salt)
    start = time.perf_counter()
    [response] = executor.await_responses(executor.enqueue_request(request))
    if response.has_error():
        raise click.ClickException(response.error_msg)
    return response.result, time.perf_counter() - start


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("engine", type=Engine.open)
@click.option("--prompt-tokens", type=click.IntRange(1), default=1936)
@click.option("--answer-tokens", type=click.IntRange(1), default=64)
@click.option("--new-tokens", type=click.IntRange(1), default=32, help="Of the second turn.")
def main(engine: Engine, prompt_tokens: int, answer_tokens: int, new_tokens: int) -> None:
    drawn = random.Random(0).choices(range(engine.vocab_size), k=prompt_tokens + new_tokens)
    model, config = trtllm.ModelType.DECODER_ONLY, trtllm.ExecutorConfig()
    with trtllm.Executor(engine.path, model, config) as executor:
        first, _ = answer(executor, drawn[:prompt_tokens], answer_tokens, "chat")
        prompt = first.output_token_ids[0] + drawn[prompt_tokens:]
        warm, warm_seconds = answer(executor, prompt, 1, "chat")
        cold, cold_seconds = answer(executor, prompt, 1, "another")
    if (warm.output_token_ids, warm.log_probs) != (cold.output_token_ids, cold.log_probs):
        raise click.ClickException("the cached turn gave another answer")
    print(
        f"{len(prompt)} tokens: {cold_seconds:.2f} s cold, and {warm_seconds:.3f} s with "
        f"{warm.num_cached_tokens} cached: {cold_seconds / warm_seconds:.1f}x sooner"
    )


if __name__ == "__main__":
    main()
