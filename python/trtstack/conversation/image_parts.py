"""Carries a conversation's images past everything that takes a message's content to be text.

Each image becomes a mark in that text. Once the messages are as the template wants them, the marks
become parts again.
"""

import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from trtstack.conversation.messages import Message, is_text_part
from trtstack.images import Picture, open_pictures

# OpenAI's, vLLM's and transformers'. Each has its image under the name of its type.
_TYPES = ("image_url", "image_pil", "image")
_DETAILS = ("auto", "low", "high", "original")
# Private characters, which no filter changes and no user can guess.
_MARK = "".join(chr(0xF0000 + secrets.randbelow(0xFFFE)) for _ in range(8))
_MARKED = re.compile(f"{_MARK}([0-9]+){_MARK}")


def mark_images(messages: Sequence[Mapping[str, Any]]) -> tuple[Any, list[Picture]]:
    """Whatever is malformed stays as it is, for `plain_messages` to refuse."""
    given: list[tuple[object, bool]] = []

    def marked(message: Any) -> Any:
        parts = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(parts, list | tuple) or not any(map(_is_image, parts)):
            return message
        if not all(_is_image(part) or is_text_part(part) for part in parts):
            return message
        text = ""
        for is_image, run in itertools.groupby(parts, _is_image):
            if not is_image:
                text += "\n".join(part[part["type"]] for part in run)
                continue
            for part in run:
                text += f"{_MARK}{len(given)}{_MARK}"
                given.append(_source_of(part))
        return {**message, "content": text}

    told = [marked(each) for each in messages] if isinstance(messages, list | tuple) else messages
    return told, open_pictures(given)


def with_image_parts(
    messages: list[Message], pictures: Sequence[Picture]
) -> tuple[list[Message], list[Picture]]:
    """Also the pictures, in the order that the messages now have them."""
    told, shown = [], []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list) and len(content) == 1 and is_text_part(content[0]):
            content = content[0].get("text")
        first, *rest = _MARKED.split(content) if isinstance(content, str) else [""]
        parts = [{"type": "text", "text": first}]
        for index, after in zip(rest[::2], rest[1::2], strict=True):
            parts += [{"type": "image"}, {"type": "text", "text": after}]
            shown.append(pictures[int(index)])
        parts = [part for part in parts if part.get("text") != ""]
        told.append(message | {"content": parts} if rest else message)
    return told, shown


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def _source_of(part: Mapping[str, Any]) -> tuple[object, bool]:
    source = part.get(part["type"], part.get("url"))
    if not isinstance(source, Mapping):
        return source, False
    if (detail := source.get("detail") or "auto") not in _DETAILS:
        raise ValueError(f"an image's detail is one of {list(_DETAILS)}, not {detail!r:.40}")
    return source.get("url"), detail == "low"
