"""Turns texts, and pairs of them, into tokens as sentence-transformers does."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtstack.conversation.template import render
from trtstack.text import Tokenizer, TooManyTokens
from trtstack.text.control_tokens import ControlTokens
from trtstack.text.length import check_text, most_characters

_TEXTS_AT_ONCE = 64

# Token ids, and where those of a second token type start.
Encoded = tuple[list[int], int | None]


@dataclass(frozen=True)
class Limit:
    tokens: int
    cuts: bool  # whether a longer text is cut, or refused


class PlainTexts:
    """The tokenizer's own special tokens go around a text, or around and between two."""

    def __init__(self, tokenizer: Tokenizer, lower_case: bool) -> None:
        self._tokenizer, self._lower_case = tokenizer, lower_case

    def encode(
        self, inputs: Sequence[tuple[str, ...]], prompt: str, limit: Limit
    ) -> Iterator[Encoded]:
        """An input is one text, or a query and a document."""
        for start in range(0, len(inputs), _TEXTS_AT_ONCE):
            prompted = functools.cache(prompt.__add__)  # one copy of a query, which may be huge
            chunk = [(prompted(a), *rest) for a, *rest in inputs[start : start + _TEXTS_AT_ONCE]]
            ids, faults = self._ids_of({text for parts in chunk for text in parts}, limit)
            for parts in chunk:
                if fault := next((faults[text] for text in parts if text in faults), None):
                    raise fault
                yield self._framed([ids[text] for text in parts], limit)

    def prompt_length(self, prompt: str) -> int:
        """With the special tokens before it."""
        ids = self._tokenizer.encode(prompt.lower() if self._lower_case else prompt)
        return len(ids) - (ids[-1] in self._tokenizer.special_ids) if ids else 0

    def _ids_of(
        self, texts: set[str], limit: Limit
    ) -> tuple[dict[str, list[int]], dict[str, ValueError]]:
        """A fault waits for its text's turn, so that it can be named."""
        backend, sound, faults = self._tokenizer.backend, {}, {}
        for text in texts:
            kept = text[: most_characters(limit.tokens)] if limit.cuts else text
            try:
                check_text(backend, kept, None if limit.cuts else limit.tokens)
                sound[text] = kept.lower() if self._lower_case else kept
            except ValueError as error:
                faults[text] = error
        encodings = backend.encode_batch_fast([*sound.values()], add_special_tokens=False)
        return {text: each.ids for text, each in zip(sound, encodings, strict=True)}, faults

    def _framed(self, parts: list[list[int]], limit: Limit) -> Encoded:
        frame, second_offset = self._frames[len(parts)]
        room = limit.tokens - sum(map(len, frame))
        if (excess := sum(map(len, parts)) - room) > 0:
            if not limit.cuts or room < 0:
                raise TooManyTokens(f"{limit.tokens + excess} tokens", limit.tokens)
            parts = _cut_longest_first(parts, room)
        ids = frame[0].copy()
        for part, after in zip(parts, frame[1:], strict=True):
            ids += part + after
        return ids, None if second_offset is None else second_offset + len(parts[0])

    @functools.cached_property
    def _frames(self) -> dict[int, tuple[list[list[int]], int | None]]:
        """For one text and for two: the tokens around them, and how many have the first type."""
        frames = {}
        for count in (1, 2):
            sample = self._tokenizer.backend.encode("a", "a" if count == 2 else None)
            frame: list[list[int]] = [[] for _ in range(count + 1)]
            place = 0
            for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
                if text is None:
                    frame[place].append(token)
                else:
                    place = text + 1
            types = sample.type_ids
            first = types.index(1) - sample.sequence_ids.count(0) if 1 in types else None
            frames[count] = frame, first
        return frames


def _cut_longest_first(parts: list[list[int]], room: int) -> list[list[int]]:
    """A pair loses the end of the longer text, until the two are alike."""
    if len(parts) == 1:
        return [parts[0][:room]]
    first, second = parts
    shorter = min(len(first), len(second), room // 2)
    kept = room - shorter if len(first) > len(second) else shorter
    return [first[:kept], second[: room - kept]]


class TemplatedTexts:
    """The chat template frames the texts. One that spells a control token does not get it."""

    def __init__(
        self, tokenizer: Tokenizer, lower_case: bool, variables: Mapping[str, Any]
    ) -> None:
        if not tokenizer.has_chat_template:
            raise ValueError("the model's texts go through a chat template, but it has none")
        self._tokenizer, self._lower_case = tokenizer, lower_case
        self._variables = {"add_generation_prompt": False, **tokenizer.named_tokens, **variables}
        special = [text for text, i in tokenizer.added_ids.items() if i in tokenizer.special_ids]
        self._control_tokens = ControlTokens(tokenizer, special)
        self._spelling = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def encode(
        self, inputs: Sequence[tuple[str, ...]], prompt: str, limit: Limit
    ) -> Iterator[Encoded]:
        """A text that is cut keeps the template's end, after which the model answers."""
        shorten = functools.lru_cache(2)(lambda text: cut_text(self._tokenizer, text, limit.tokens))
        for parts in inputs:
            if limit.cuts:
                ids = self._ids([*map(shorten, parts)], prompt, None)
            else:
                ids = self._ids(parts, prompt, limit.tokens)
            if len(ids) > limit.tokens:
                end = self._end(len(parts), prompt)
                if not limit.cuts or len(end) > limit.tokens:
                    raise TooManyTokens(f"{len(ids)} tokens", limit.tokens)
                ids = ids[: limit.tokens - len(end)] + end
            yield ids, None

    def prompt_length(self, prompt: str) -> int:
        return 0

    def _ids(self, parts: Sequence[str], prompt: str, max_tokens: int | None) -> list[int]:
        roles = ["query", "document"] if len(parts) == 2 else ["user"]
        said = {"system": prompt} if prompt else {}
        said |= zip(roles, parts, strict=True)

        def rendered(contents: Mapping[str, str]) -> str:
            messages = [{"role": role, "content": text} for role, text in contents.items()]
            source = self._tokenizer.chat_templates["default"]
            text = render(source, self._variables | {"messages": messages})
            return text.lower() if self._lower_case else text

        hidden = {r: self._spelling.sub(lambda m: "_" * len(m[0]), t) for r, t in said.items()}
        text = rendered(said)
        masked = text if hidden == said else rendered(hidden)
        if len(masked) != len(text):
            raise ValueError("the text spells a control token, which the chat template acts on")
        return self._control_tokens.encode(text, masked, max_tokens)

    def _end(self, count: int, prompt: str) -> list[int]:
        one, other = (reversed(self._ids([word] * count, prompt, None)) for word in ("a", "b"))
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        return [token for token, _ in shared][::-1]


def cut_text(tokenizer: Tokenizer, text: str, max_tokens: int) -> str:
    """Its first tokens, without special ones."""
    text = text[: most_characters(max_tokens)]
    check_text(tokenizer.backend, text, None)
    spans = tokenizer.spans(text, add_special_tokens=False)
    return text if len(spans) <= max_tokens else text[: spans[max_tokens - 1][1]]
