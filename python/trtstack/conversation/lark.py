"""Puts a grammar together in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trtstack.text import Tokenizer

# As models write JSON. Free white space would let a weak one pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "/(?s:.+)/"


class Lark:
    """Each method adds the rules that it needs, and returns an expression."""

    def __init__(self, tokenizer: Tokenizer, tags: Sequence[str]) -> None:
        """Those of the tokenizer's added tokens that lie within `tags` are matched as tokens."""
        self.size = 0  # characters
        self._names: dict[tuple[str, str], str] = {}  # by a rule's options and body
        self._lines: list[str] = []
        joined = "\0".join(tags)
        self._ids = {
            text: token_id
            for text, token_id in tokenizer.added_ids.items()
            if text in joined and not (text.isspace() or text.isalnum()) and len(text) > 1
        }
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "", *, prefix: str = "rule") -> str:
        if (options, body) not in self._names:
            name = self._names[options, body] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{name}{options}: {body}")
            self.size += len(self._lines[-1]) + 1
        return self._names[options, body]

    def one_of(self, *choices: str) -> str:
        return self.rule(" | ".join(choices))

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(json_rule(schema))

    def without(self, tags: Sequence[str], text: str = ANY_TEXT, starts: Sequence[str] = ()) -> str:
        """A terminal. The parser reads text, which so must spell no tag that the grammar missed."""
        body = f"{text} & ~/(?s:.*)({any_of(tags)})(?s:.*)/"
        if starts:
            body += f" & ~/\\s*({any_of(starts)})(?s:.*)/"
        return self.rule(body, prefix="TEXT")

    def literal(self, text: str) -> str:
        return self._pieces(self._token.split(text))

    def up_to(self, text: str, tag: str) -> str:
        """`text` is made of terminals. The lexer must not run through the tag with it."""
        first, *rest = self._token.split(tag)
        joined = f"{text} {first and json.dumps(first, ensure_ascii=False)}"
        if not rest:
            return self.rule(joined, "[lazy]")
        lead = self.rule(joined, prefix="TEXT") if first and text else joined
        return self.rule(f"{lead} {self._pieces(['', *rest])}")

    def is_token(self, text: str) -> bool:
        return text in self._ids

    def has_token(self, text: str) -> bool:
        return self._token.search(text) is not None

    def _pieces(self, pieces: Sequence[str]) -> str:
        """Text and tokens in turn. A grammar's text never matches the token that a model writes."""
        return " ".join(
            f"<[{self._ids[piece]}]>" if index % 2 else json.dumps(piece, ensure_ascii=False)
            for index, piece in enumerate(pieces)
            if piece
        )


def json_rule(schema: Mapping[str, Any]) -> str:
    own = schema.get("x-guidance", {})
    options = own if own.keys() & {*_LAYOUT, "whitespace_pattern"} else _LAYOUT | own
    return f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}"


def any_of(tags: Sequence[str]) -> str:
    return "|".join(re.sub(r"[^\w<>]", lambda c: rf"\x{{{ord(c[0]):x}}}", tag) for tag in tags)
