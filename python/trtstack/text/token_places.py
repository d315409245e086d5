"""Where each token stands in a text, and how it reads there."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trtstack.text.detokenizer import Detokenizer
from trtstack.text.tokenizer import Tokenizer


class Place(NamedTuple):
    offset: int  # in characters; a token that starts inside one has that character's
    text: str | None  # None for raw bytes, and for a token that the text leaves out


class Placer:
    """Places tokens in the text that they decode to behind `prompt`, which begins at `start`."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt: Sequence[int] = (),
        start: int = 0,
        *,
        skip_special_tokens: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer, prompt, skip_special_tokens=skip_special_tokens
        )
        self._length = start

    def place(self, token_ids: Iterable[int]) -> list[Place]:
        return list(map(self._place, token_ids))

    def _place(self, token_id: int) -> Place:
        if not (self._tokenizer and self._detokenizer and self._detokenizer.shows(token_id)):
            return Place(self._length, None)
        broken, text = self._detokenizer.push_apart(token_id)
        offset = self._length + len(broken)
        self._length = offset + len(text)
        return Place(offset, None if self._tokenizer.token_bytes.is_fragment(token_id) else text)


def places_in_source(
    tokenizer: Tokenizer, text: str, token_ids: Sequence[int], *, add_special_tokens: bool
) -> list[Place]:
    """Places tokens in the text that they were encoded from, which decoding need not give back."""
    spans = tokenizer.spans(text, add_special_tokens=add_special_tokens)
    offsets, is_text = [], []
    offset = previous_end = 0
    for token_id, (start, end) in zip(token_ids, spans, strict=True):
        is_added = end == 0 and token_id in tokenizer.special_ids
        if is_added:  # before the text, or after it
            offset = len(text) if previous_end else 0
        else:
            # Some tokenizers leave a token's leading spaces out of its span.
            data = tokenizer.token_bytes(token_id)
            spaces = min(len(data) - len(data.lstrip(b" ")), max(0, start - previous_end))
            offset, previous_end = max(offset, start - spaces), end
        offsets.append(offset)
        is_text.append(not is_added and not tokenizer.token_bytes.is_fragment(token_id))
    return [
        Place(start, text[start:end] if has_text else None)
        for start, end, has_text in zip(offsets, [*offsets[1:], len(text)], is_text, strict=True)
    ]
