"""The tokenizer and chat templates that travel in an engine."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from trtstack.engine import Engine, is_engine
from trtstack.text.length import check_text
from trtstack.text.token_bytes import TokenBytes


class Tokenizer:
    """Reads an engine's or a folder's files, and runs tokenizer.json as it stands. Thread-safe."""

    def __init__(self, source: Engine | Path) -> None:
        if isinstance(source, Path) and is_engine(source):
            source = Engine.open(source)
        self.backend = _read_tokenizer(source)
        added = self.backend.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id in added if added[token_id].special)
        self.is_byte_level = isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)
        self.token_bytes = TokenBytes(self.backend)
        self._token_texts: dict[int, str] = {}  # decoding costs ten times a look-up
        # A request's prompts share its bad words. The cache holds no reference to self.
        self.spellings = functools.lru_cache(1024)(functools.partial(_spellings, self.backend))
        config = _read_config(source)
        self.named_tokens = _named_special_tokens(config)
        self.chat_templates = _read_templates(source, config)

    @property
    def has_chat_template(self) -> bool:
        return "default" in self.chat_templates

    def encode(
        self, text: str, *, add_special_tokens: bool = True, max_tokens: int | None = None
    ) -> list[int]:
        """Raises TooManyTokens early for a text that is well beyond `max_tokens`."""
        return encode(self.backend, text, add_special_tokens, max_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens are kept. An id that the tokenizer lacks has no text."""
        if len(token_ids) != 1:
            return self.backend.decode(token_ids, skip_special_tokens=False)
        text = self._token_texts.get(token_ids[0])
        if text is None:
            text = self.backend.decode(token_ids, skip_special_tokens=False)
            self._token_texts[token_ids[0]] = text
        return text

    def check_length(self, text: str, max_tokens: int) -> None:
        """Raises TooManyTokens, as `encode` would."""
        check_text(self.backend, text, max_tokens)

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Adds what `add_special_tokens` adds."""
        sample = self.backend.encode("a")
        own = [place for place, added in enumerate(sample.special_tokens_mask) if not added]
        return [*sample.ids[: own[0]], *token_ids, *sample.ids[own[-1] + 1 :]]

    def spans(self, text: str, *, add_special_tokens: bool = True) -> list[tuple[int, int]]:
        """Where each of `encode`'s tokens lies in `text`. One that was added has (0, 0)."""
        [encoding] = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.offsets)


def encode(
    tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool, max_tokens: int | None
) -> list[int]:
    check_text(tokenizer, text, max_tokens)
    # The batch form releases the GIL, so a long prompt holds up no other request.
    [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def _spellings(tokenizer: tokenizers.Tokenizer, word: str) -> list[list[int]]:
    """A word has other tokens at the start of a text than after a space."""
    word = word.lstrip() or word
    return [encode(tokenizer, text, False, None) for text in (word, f" {word}")]


def _damaged(source: Engine | Path, name: str, problem: object) -> ValueError:
    folder = source if isinstance(source, Path) else source.path
    return ValueError(
        f"{folder / name} cannot be read: {problem}; "
        "rebuild the engine with `trtstack build`, or restore the file"
    )


def _read_text(source: Engine | Path, name: str) -> str | None:
    if isinstance(source, Engine):
        content = source.read_file(name)
    else:
        content = (source / name).read_bytes() if (source / name).is_file() else None
    try:
        return None if content is None else content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _damaged(source, name, error) from None


def _read_tokenizer(source: Engine | Path) -> tokenizers.Tokenizer:
    if (text := _read_text(source, "tokenizer.json")) is None:
        raise _damaged(source, "tokenizer.json", "it is missing")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise _damaged(source, "tokenizer.json", error) from None
    # Left over from training, these would silently cut or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_config(source: Engine | Path) -> dict[str, Any]:
    text = _read_text(source, "tokenizer_config.json")
    try:
        return {} if text is None else dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(source, "tokenizer_config.json", error) from None


def _named_special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and the like, which older files save as objects."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _read_templates(source: Engine | Path, config: dict[str, Any]) -> dict[str, str]:
    if (templates := _saved_templates(config.get("chat_template") or {})) is None:
        problem = "its chat_template is neither text nor a list of named templates"
        raise _damaged(source, "tokenizer_config.json", problem)
    if (text := _read_text(source, "chat_template.jinja")) is not None:
        templates["default"] = text
    return templates


def _saved_templates(saved: Any) -> dict[str, str] | None:
    if isinstance(saved, str):
        return {"default": saved}
    try:
        templates = saved if isinstance(saved, dict) else {e["name"]: e["template"] for e in saved}
    except (KeyError, TypeError):
        return None
    is_text = all(isinstance(text, str) for entry in templates.items() for text in entry)
    return templates if is_text else None
