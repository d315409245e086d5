"""Refuses a text that is invalid or too long, at a cost that follows the limit and not the text."""

import math

import tokenizers

_CHARACTERS_PER_TOKEN = 16  # prose and code have 3 to 5
_SPARE_CHARACTERS = 1 << 16
_SLICE = 1 << 14  # characters
_TOKENS_PER_CUT = 64  # more than cutting through a word or a special token adds


class TooManyTokens(ValueError):
    """A text does not fit the model's context."""

    def __init__(self, size: str, max_tokens: float) -> None:
        super().__init__(
            f"this model's maximum context length is {max_tokens} tokens, but the prompt has {size}"
        )


def most_characters(max_tokens: int) -> int:
    """No text of so many tokens is taken to be longer."""
    return _CHARACTERS_PER_TOKEN * max_tokens + _SPARE_CHARACTERS


def check_text(tokenizer: tokenizers.Tokenizer, text: str, max_tokens: int | None) -> None:
    """Counts a slice at a time, since the library needs hundreds of bytes for each token."""
    limit = math.inf if max_tokens is None else max_tokens
    if len(text) > (longest := math.inf if max_tokens is None else most_characters(max_tokens)):
        raise TooManyTokens(f"{len(text)} characters, and the limit is {longest}", limit)
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
    if len(text) <= _SLICE or size <= limit:
        return
    count = 0
    for start in range(0, len(text), _SLICE):
        piece = text[start : start + _SLICE]
        [encoding] = tokenizer.encode_batch_fast([piece], add_special_tokens=False)
        if (count := count + len(encoding) - _TOKENS_PER_CUT) > limit:
            raise TooManyTokens("more", limit)
