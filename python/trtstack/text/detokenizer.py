"""Turns one sequence's tokens into text as they arrive."""

from collections.abc import Sequence

from trtstack.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # what the bytes of an incomplete or invalid character decode to
_MAX_CHARACTER_BYTES = 4
_MAX_PENDING_TOKENS = 16


class Detokenizer:
    """The joined text is the same however the tokens are grouped into calls.

    A token has no text of its own: SentencePiece drops the space of the first word, and one
    character's bytes can span tokens. So new tokens are decoded behind the previous ones, the
    context, and they wait while their text ends in an incomplete character.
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
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if kept_special_tokens:
            self._skipped -= {tokenizer.added_ids.get(text) for text in kept_special_tokens}
        self._pending: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        self._start_behind(self._with_text(prompt[-self.PROMPT_TAIL :]))

    def push(self, token_ids: Sequence[int]) -> str:
        """Returns the text that these tokens complete."""
        if len(token_ids) == 1 and self._tokenizer.is_byte_level and not self._pending:
            # A stream's usual case: a token of whole characters, which needs no context.
            token_id = token_ids[0]
            text = "" if token_id in self._skipped else self._tokenizer.decode(token_ids)
            if _REPLACEMENT not in text:
                self._context, self._context_text = [], ""
                return text
        token_ids = self._with_text(token_ids)
        if len(token_ids) > 1 and not self._pending:
            text = self._decode(token_ids)
            if _REPLACEMENT not in text:  # the usual case, decoded at once
                self._set_context(token_ids)
                return text
        return "".join(map(self._push_one, token_ids))

    def flush(self) -> str:
        """Returns what is still held back, once the sequence has ended."""
        return self._release(len(self._pending), self._decode(self._pending))

    def _push_one(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._decode(self._pending)
        if not text.endswith(_REPLACEMENT):
            return self._release(len(self._pending), text)
        if len(self._pending) > _MAX_PENDING_TOKENS:
            # A run of invalid bytes must not be decoded again and again. Only its last tokens
            # can still become a character.
            count = len(self._pending) - (_MAX_CHARACTER_BYTES - 1)
            head = self._decode(self._pending[:count])
            if head + self._tokenizer.decode(self._pending[count:]) == text:
                return self._release(count, head)
        return ""

    def _release(self, count: int, text: str) -> str:
        self._set_context(self._pending[:count])
        del self._pending[:count]
        return text

    def _decode(self, token_ids: list[int]) -> str:
        text = self._tokenizer.decode(self._context + token_ids)
        new_text = text[len(self._context_text) :]
        if text.startswith(self._context_text) and not new_text.startswith(_REPLACEMENT):
            return new_text
        # With byte fallback, one invalid byte spoils the valid bytes before it.
        return self._tokenizer.decode(token_ids)

    def _set_context(self, token_ids: list[int]) -> None:
        self._context = token_ids
        self._context_text = self._tokenizer.decode(token_ids)

    def _start_behind(self, prompt: list[int]) -> None:
        """Takes the prompt's last whole character as the context."""
        for count in range(1, _MAX_CHARACTER_BYTES + 1):
            if _REPLACEMENT not in self._tokenizer.decode(prompt[-count:]):
                self._set_context(prompt[-count:])
                return

    def _with_text(self, token_ids: Sequence[int]) -> list[int]:
        # A token with no text would make an empty context, and the next word would lose its space.
        knows = self._tokenizer.knows
        return [token for token in token_ids if token not in self._skipped and knows(token)]
