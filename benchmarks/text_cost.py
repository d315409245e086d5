"""The processor time that the worst inputs cost in turning tokens into text, at two sizes.

    python benchmarks/text_cost.py

Ten times the size should take ten times as long. It needs GPT-2's tokenizer, and no model.
"""

import random
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download

from trtstack.executor import ScoredTokens
from trtstack.serve.openai.logprobs import chat_logprobs, completion_logprobs, scored_columns
from trtstack.text import Detokenizer, StopMatcher, Tokenizer
from trtstack.text.token_places import Placer

ENDS_INSIDE_A_CHARACTER = 47490
WIDTH = 21  # a token and 20 alternatives


def near_stops(_: Tokenizer, tokens: int) -> Callable[[], object]:
    stops = ["a" * (255 - number) + "b" + "a" * number for number in range(32)]
    return lambda: [list(map(StopMatcher(stops).push, ["aaaa"] * tokens)) for _ in range(4)]


def partial_characters(tokenizer: Tokenizer, tokens: int) -> Callable[[], object]:
    return lambda: list(map(Detokenizer(tokenizer).push, [[ENDS_INSIDE_A_CHARACTER]] * tokens))


def random_scores(tokens: int) -> ScoredTokens:
    rng, count = random.Random(0), tokens * WIDTH
    log_probs = [-rng.expovariate(0.2) for _ in range(count)]
    return ScoredTokens(WIDTH, rng.choices(range(5000), k=count), log_probs)


def chat_scores(tokenizer: Tokenizer, tokens: int) -> Callable[[], object]:
    scored = random_scores(tokens)
    return lambda: sum(map(len, chat_logprobs(tokenizer, scored).parts))


def completion_scores(tokenizer: Tokenizer, tokens: int) -> Callable[[], object]:
    scored = random_scores(tokens)

    def word() -> int:
        places = Placer(tokenizer, skip_special_tokens=True).place(scored.token_ids[::WIDTH])
        return sum(map(len, completion_logprobs([scored_columns(tokenizer, scored, places)]).parts))

    return word


CASES = {
    "32 stops of 256 characters that nearly match, n 4": near_stops,
    "Tokens that each end inside a character": partial_characters,
    "A chat's log-probabilities, 20 alternatives": chat_scores,
    "A completion's log-probabilities, 20 alternatives": completion_scores,
}


def main() -> None:
    tokenizer = Tokenizer(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).parent)
    print("| Input | 2,500 tokens | 25,000 tokens |\n|---|---|---|")
    for name, case in CASES.items():
        cells = []
        for tokens in (2500, 25_000):
            work, start = case(tokenizer, tokens), time.process_time()
            work()
            cells.append(f"{1000 * (time.process_time() - start):.0f} ms")
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
