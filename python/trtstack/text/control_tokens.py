"""Encodes a text in which only some spellings of the control tokens are meant as tokens."""

import itertools
import secrets
from collections.abc import Collection
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken

from trtstack.text.tokenizer import Tokenizer, encode


class ControlTokens:
    """`tokens` are some of the tokenizer's added tokens. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, tokens: Collection[str]) -> None:
        self.tokens = tokens
        self._tokenizer = tokenizer
        self._ids = {tokenizer.added_ids[token] for token in tokens}
        self._password = f"\U0010ffff{secrets.token_hex(8)}"
        # It has no vocabulary, so it finds the tokens and nothing else.
        self._finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, ""))
        self._finder.add_tokens([AddedToken(token, normalized=False) for token in tokens])

    def encode(self, text: str, masked: str, max_tokens: int | None) -> list[int]:
        """A control token counts only where `masked`, which is as long as `text`, has it too."""
        token_ids = self._tokenizer.encode(text, add_special_tokens=False, max_tokens=max_tokens)
        [found] = self._finder.encode_batch([masked])
        meant = [span for span, is_token in zip(found.offsets, found.ids, strict=True) if is_token]
        given = [token_id for token_id in token_ids if token_id in self._ids]
        if masked == text and len(given) <= len(meant):
            return token_ids
        if given == [self._tokenizer.added_ids[text[start:end]] for start, end in meant]:
            return token_ids
        twin, true_ids = self._twin
        cuts = [0, *(start for start, _ in meant), len(text)]
        signed = self._password.join(text[a:b] for a, b in itertools.pairwise(cuts))
        return [
            true_id
            for token_id in encode(twin, signed, False, max_tokens)
            for true_id in true_ids.get(token_id, (token_id,))
        ]

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """A tokenizer that knows control tokens only behind the password, and what its ids mean."""
        original = self._tokenizer.backend
        twin = tokenizers.Tokenizer(original.model)  # shared, not copied
        twin.normalizer, twin.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = original.get_added_tokens_decoder()
        true_ids: dict[Any, list[int]] = {}
        for token_id in self._ids:
            token = added[token_id]
            added[token_id] = AddedToken(
                self._password + token.content,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            # The vocabulary itself may be able to merge its way to the token.
            is_unknown = token.content == self._tokenizer.named_tokens.get("unk_token")
            if original.model.token_to_id(token.content) == token_id and not is_unknown:
                true_ids[token_id] = [t.id for c in token.content for t in twin.model.tokenize(c)]
        twin.add_tokens(list(added.values()))
        true_ids |= {twin.token_to_id(token.content): [i] for i, token in added.items()}
        return twin, true_ids
