"""The tokenizer and chat templates that travel in an engine."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

Message = Mapping[str, Any]

# A byte-level vocabulary spells a visible byte as itself, and numbers the others from U+0100.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN_BYTES = dict(enumerate(sorted(set(range(0x100)) - set(_VISIBLE_BYTES)), 0x100))


class Tokenizer:
    """Reads a folder's tokenizer files, and runs tokenizer.json as it stands. Thread-safe."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = _read_tokenizer(folder / "tokenizer.json")
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id in added if added[token_id].special)
        self.is_byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        self._token_texts: dict[int, str] = {}  # decoding costs ten times a look-up
        config = _read_config(folder / "tokenizer_config.json")
        self._special_tokens = _named_special_tokens(config)
        self.chat_templates = _read_templates(folder, config)

    @property
    def has_chat_template(self) -> bool:
        return "default" in self.chat_templates

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
        # The batch form releases the GIL, so a long prompt holds up no other request.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def spellings(self, word: str) -> list[list[int]]:
        """A word has other tokens at the start of a text than after a space."""
        word = word.lstrip() or word
        return [self.encode(text, add_special_tokens=False) for text in (word, f" {word}")]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens are kept. An id that the tokenizer lacks has no text."""
        if len(token_ids) != 1:
            return self._tokenizer.decode(token_ids, skip_special_tokens=False)
        text = self._token_texts.get(token_ids[0])
        if text is None:
            text = self._tokenizer.decode(token_ids, skip_special_tokens=False)
            self._token_texts[token_ids[0]] = text
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        piece: str = self._tokenizer.id_to_token(token_id) or ""
        if piece in self.added_ids:
            return piece.encode()
        if self.is_byte_level:
            return piece.translate(_HIDDEN_BYTES).encode("latin-1", errors="replace")
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def knows(self, token_id: int) -> bool:
        """A model's vocabulary may be padded beyond its tokenizer's."""
        return self._tokenizer.id_to_token(token_id) is not None

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """`chat_template` is the name of one of the model's templates, or Jinja source.

        The text has its special tokens already: encode it with `add_special_tokens=False`.
        """
        from trtstack.text.chat_template import render  # here: plain prompts need no Jinja

        context = {"tools": tools, "documents": None, **self._special_tokens, **(variables or {})}
        context["add_generation_prompt"] = add_generation_prompt
        return render(self._choose_template(chat_template, tools is not None), messages, context)

    def _choose_template(self, requested: str | None, with_tools: bool) -> str:
        if requested is not None and "{" in requested:
            return requested
        name = requested or (
            "tool_use" if with_tools and "tool_use" in self.chat_templates else "default"
        )
        if name in self.chat_templates:
            return self.chat_templates[name]
        if not self.chat_templates:
            raise ValueError("this model has no chat template: pass one, or use a plain prompt")
        raise ValueError(
            f"this model has no chat template named {name!r}; it has {sorted(self.chat_templates)}"
        )


def _damaged(path: Path, problem: object) -> ValueError:
    return ValueError(
        f"{path} cannot be read: {problem}; "
        "rebuild the engine with `trtstack build`, or restore the file"
    )


def _read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise _damaged(path, error) from None
    # Left over from training, these would silently cut or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(path, error) from None


def _named_special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and the like, which older files save as objects."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _read_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    templates = _saved_templates(config.get("chat_template") or {})
    if templates is None:
        problem = "its chat_template is neither text nor a list of named templates"
        raise _damaged(folder / "tokenizer_config.json", problem)
    if (path := folder / "chat_template.jinja").is_file():
        try:
            templates["default"] = path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise _damaged(path, error) from None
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
