"""What is asked: made-up prompts of chosen lengths, the same for every engine and server."""

import random
from dataclasses import dataclass
from typing import Any, TypeAlias

# After a space, each is one token in the common vocabularies.
_WORDS = """
the of and to in is that for it as was with be by on not he this are or his from at which but have
an had they you were their one all we can her has there been if more when will would who so no she
other its may these what them than some him time into only do could new about two then first any
like now my such make over our even most me state after also made many did must before back see
through way where get much go well your know should down work year because come people just say each
those take day good how long own too little use very great still men here life both between old
""".split()  # noqa: SIM905
_FIRST_ID = 10  # past the usual special tokens

Prompt: TypeAlias = str | list[int] | list[dict[str, Any]]  # text, token ids or messages


@dataclass(frozen=True)
class Turn:
    prompt: Prompt
    max_tokens: int


@dataclass(frozen=True)
class Session:
    """A user's requests, one after another. Later turns add to the first one's conversation."""

    turns: list[Turn]
    arrival: float | None = None  # seconds from the start, in a trace


@dataclass(frozen=True)
class Lengths:
    """Uniform from `least` to `most`."""

    least: int
    most: int

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least}-{self.most}"

    def draw(self, generator: random.Random) -> int:
        return generator.randint(self.least, self.most)


def draw_tokens(generator: random.Random, count: int) -> list[int]:
    return generator.choices(range(len(_WORDS)), k=count)


def spell(tokens: list[int], as_ids: bool) -> str | list[int]:
    if as_ids:
        return [_FIRST_ID + token for token in tokens]
    return "".join(f" {_WORDS[token]}" for token in tokens)


@dataclass(frozen=True, kw_only=True)
class Synthetic:
    input_len: Lengths  # of each turn's own text
    output_len: Lengths
    prefix_len: int = 0  # more tokens, with which every session starts
    turns: int = 1  # above 1, a chat
    token_ids: bool = False

    def sessions(self, count: int, seed: str) -> list[Session]:
        """The prompts differ with the seed, so that no run finds another's in the cache."""
        sizes, words = random.Random(0), random.Random(seed)  # every run has the same lengths
        prefix = draw_tokens(words, self.prefix_len)

        def turn(opening: list[int]) -> Turn:
            text = spell(opening + draw_tokens(words, self.input_len.draw(sizes)), self.token_ids)
            prompt = text if self.turns == 1 else [{"role": "user", "content": text}]
            return Turn(prompt, self.output_len.draw(sizes))

        return [
            Session([turn(prefix), *(turn([]) for _ in range(self.turns - 1))])
            for _ in range(count)
        ]
