"""Turns one sequence's tokens into text as they arrive."""

import codecs
import itertools
from collections.abc import Sequence

from trtstack.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # what the bytes of an incomplete or invalid character decode to


class Detokenizer:
    """The joined text is the same however the tokens are grouped into calls.

    A token has no text of its own. SentencePiece drops the space of the first word, so tokens are
    decoded behind the previous one. One character's bytes can span tokens, so they wait until it is
    complete or cannot be.

    The text is the tokenizer's own, with one exception. With byte fallback, an invalid byte makes
    the tokenizer replace its whole run of byte tokens; characters completed before it are kept.
    """

    PROMPT_TAIL = 16  # no more of the prompt is read

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        *,
        skip_special_tokens: bool = True,
        kept_special_tokens: Sequence[str] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if kept_special_tokens:
            self._skipped -= {tokenizer.added_ids.get(text) for text in kept_special_tokens}
        self._previous = list(filter(self.shows, prompt[-self.PROMPT_TAIL :]))[-1:]
        self._held = b""  # the start of a character
        self._spoiled = False  # this run of fallback bytes has had an invalid one

    def shows(self, token_id: int) -> bool:
        """Whether a token adds to the text."""
        return token_id not in self._skipped and bool(self._bytes(token_id))

    def push(self, token_ids: Sequence[int]) -> str:
        """Returns the text that these tokens complete."""
        if len(token_ids) == 1:  # a stream's usual case
            return self._push_one(token_ids[0])
        runs = itertools.groupby(filter(self.shows, token_ids), self._bytes.is_fragment)
        return "".join(
            "".join(map(self._push_one, run)) if fragments else self._push_whole(list(run))
            for fragments, run in runs
        )

    def push_apart(self, token_id: int) -> tuple[str, str]:
        """`push` in two parts: for a character that the token breaks off, and for the token."""
        continues = b"\x80" <= self._bytes(token_id) < b"\xc0"
        broken = 0 if continues else len(self._held_text())
        text = self._push_one(token_id)
        return text[:broken], text[broken:]

    def flush(self) -> str:
        """Returns what is still held back, once the sequence has ended."""
        text = self._held_text()
        self._held, self._spoiled = b"", False
        return text

    def _push_one(self, token_id: int) -> str:
        if not self.shows(token_id):
            return ""
        if not self._bytes.is_fragment(token_id):
            return self._push_whole([token_id])
        data = self._held + self._bytes(token_id)
        if self._bytes.has_byte_fallback:
            text, used = self._decode_fallback(data)
            if text == " " and not self._previous:
                text = self._tokenizer.decode([token_id])
        else:
            text, used = codecs.utf_8_decode(data, "replace")
        self._held, self._previous = data[used:], [token_id]
        return text

    def _push_whole(self, token_ids: list[int]) -> str:
        decode = self._tokenizer.decode
        if self._tokenizer.is_byte_level:
            text = decode(token_ids)
        else:
            text = decode(self._previous + token_ids)[len(decode(self._previous)) :]
        self._previous = token_ids[-1:]
        return self.flush() + text if self._held or self._spoiled else text

    def _decode_fallback(self, data: bytes) -> tuple[str, int]:
        """The text, and how many bytes it took."""
        if not self._spoiled:
            try:
                return codecs.utf_8_decode(data)
            except UnicodeDecodeError:
                self._spoiled = True
        return _REPLACEMENT * len(data), len(data)

    def _held_text(self) -> str:
        if self._bytes.has_byte_fallback:
            return _REPLACEMENT * len(self._held)
        return self._held.decode(errors="replace")
