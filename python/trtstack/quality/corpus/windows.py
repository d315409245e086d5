"""Cuts text into windows of tokens, and keeps apart the text that an engine was tuned on."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtstack.conversation import ChatFormat
from trtstack.quality.corpus.documents import read_documents
from trtstack.quality.corpus.records import Chat, Document
from trtstack.support.progress import Notice, show_notice
from trtstack.text.tokenizer import Tokenizer

Window = list[int]

SHORTEST_WINDOW = 8
_STRETCH = 64  # so many equal tokens in a row are the same text, and not a common phrase
_PIECE_CHARACTERS = 1 << 18  # a long document is tokenized only as far as it is needed


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of stretches of tokens, which find the same text again in any file, at any offset."""

    stretch: int = _STRETCH
    hashes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, windows: Sequence[Window]) -> "Fingerprint":
        stretch = min([_STRETCH, *(len(window) // 2 for window in windows)])
        starts = ((w, i) for w in windows for i in range(len(w) - stretch, -1, -stretch))
        return cls(stretch, frozenset(_hash(w[i : i + stretch]) for w, i in starts))

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "Fingerprint":
        return cls(stored["stretch"], frozenset(stored["hashes"].split())) if stored else cls()

    def to_json(self) -> dict[str, Any]:
        return {"stretch": self.stretch, "hashes": " ".join(sorted(self.hashes))}

    def occurs_in(self, tokens: Sequence[int]) -> bool:
        starts = range(len(tokens) - self.stretch + 1) if self.hashes else ()
        return any(_hash(tokens[i : i + self.stretch]) in self.hashes for i in starts)


def _hash(tokens: Sequence[int]) -> str:
    return hashlib.blake2b(np.array(tokens, "<i4").tobytes(), digest_size=6).hexdigest()


def read_windows(
    path: Path,
    tokenizer: Tokenizer,
    count: int,
    length: int,
    avoid: Fingerprint,
    notice: Notice = show_notice,
) -> list[Window]:
    """The text's first `count` windows that hold nothing to avoid, or as many as it has.

    The documents are joined, so all windows have one length: `length`, unless the text is shorter.
    """
    start = starting_tokens(tokenizer)
    pieces = _token_pieces(path, tokenizer, notice)
    step, margin = length - len(start), 2 * avoid.stretch
    stream: list[int] = []
    windows: list[Window] = []
    offset = 0
    while len(windows) < count:
        while len(stream) < offset + step + margin and (piece := next(pieces, None)) is not None:
            stream += piece
        if len(stream) < SHORTEST_WINDOW:
            raise ValueError(f"{path} has {len(stream)} tokens; {SHORTEST_WINDOW} is the least")
        if offset and len(stream) < offset + step:
            break
        # The margin finds stretches that only reach into the window.
        if not avoid.occurs_in(stream[max(0, offset - margin) : offset + step + margin]):
            windows.append(start + stream[offset : offset + step])
        offset += step
    if not windows:
        raise ValueError(
            f"the engine is tuned on the text in {path}, which would flatter it: "
            "evaluate on other text"
        )
    return windows


def distinct_tokens(windows: Sequence[Window]) -> int:
    """A token that follows the same two as before shows calibration little that is new."""
    return len({tuple(w[max(0, i - 2) : i + 1]) for w in windows for i in range(len(w))})


def starting_tokens(tokenizer: Tokenizer) -> list[int]:
    """The BOS token, if the model's prompts begin with one."""
    first = tokenizer.encode("a")[:1]
    return first if first != tokenizer.encode("a", add_special_tokens=False)[:1] else []


def _token_pieces(path: Path, tokenizer: Tokenizer, notice: Notice) -> Iterator[list[int]]:
    """A chat has the tokens that serving would give it."""
    start, chats = starting_tokens(tokenizer), ChatFormat(tokenizer)
    gap, is_warned = tokenizer.encode("\n\n", add_special_tokens=False), False
    for index, document in enumerate(read_documents(path, notice)):
        place = f"{path}, record {index + 1}"
        if isinstance(document, Chat) and tokenizer.has_chat_template:
            try:
                prompt = chats.prompt(document, add_generation_prompt=False, tools=document.tools)
            except ValueError as error:
                if not is_warned:
                    notice(f"{place}: {error}; such chats are read as plain text")
                is_warned = True
            else:  # templates write a BOS
                yield (gap if index else []) + [t for t in prompt.token_ids if t not in start]
                continue
        text = ("\n\n" if index else "") + _as_text(document)
        try:
            for offset in range(0, len(text), _PIECE_CHARACTERS):
                piece = text[offset : offset + _PIECE_CHARACTERS]
                tokens = tokenizer.encode(piece, add_special_tokens=False)
                yield [t for t in tokens if t not in start]
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None


def _as_text(document: Document) -> str:
    if isinstance(document, str):
        return document
    lines = []
    for turn in document:
        calls = turn.get("tool_calls") and json.dumps(turn["tool_calls"], ensure_ascii=False)
        said = (turn.get("reasoning_content"), turn.get("reasoning"), turn["content"], calls)
        lines.append(" ".join([f"{turn['role']}:", *map(str, filter(None, said))]))
    return "\n".join(lines)
