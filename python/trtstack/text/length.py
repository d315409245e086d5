"""Refuses a text that is too long, at a cost that follows the limit and not the text."""

import tokenizers

_CHARACTERS_PER_TOKEN = 16  # prose and code have 3 to 5
_SPARE_CHARACTERS = 1 << 16
_SLICE = 1 << 14  # characters
_TOKENS_PER_CUT = 64  # more than cutting through a word or a special token adds


class TooManyTokens(ValueError):
    """A text does not fit the model's context."""

    def __init__(self, size: str, max_tokens: int) -> None:
        super().__init__(
            f"this model's maximum context length is {max_tokens} tokens, but the prompt has {size}"
        )


def check_characters(count: int, max_tokens: int) -> None:
    if count > (longest := _CHARACTERS_PER_TOKEN * max_tokens + _SPARE_CHARACTERS):
        raise TooManyTokens(f"{count} characters, and the limit is {longest}", max_tokens)


def check_slices(tokenizer: tokenizers.Tokenizer, text: str, max_tokens: int) -> None:
    """Counts a slice at a time, since the library needs hundreds of bytes for each token."""
    if len(text) <= _SLICE or len(text.encode()) <= max_tokens:
        return
    count = 0
    for start in range(0, len(text), _SLICE):
        [encoding] = tokenizer.encode_batch_fast(
            [text[start : start + _SLICE]], add_special_tokens=False
        )
        if (count := count + len(encoding) - _TOKENS_PER_CUT) > max_tokens:
            raise TooManyTokens("more", max_tokens)
