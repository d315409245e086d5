"""Gives messages one plain shape, whichever way a client wrote them."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from trtstack.conversation.tools import function_of

Message: TypeAlias = dict[str, Any]


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Content is text, and no field is None. A call's arguments are left as they came."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError("a conversation must be a list of one or more messages")
    return [_plain_message(index, message) for index, message in enumerate(messages)]


def functions_called(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    for message in messages:
        for call in message.get("tool_calls", ()):
            yield call.get("function", call)


def json_value(text: str) -> Any:
    """Raises ValueError unless it can be written as JSON again."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json_value(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _plain_message(index: int, given: Mapping[str, Any]) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f"message {index} must be a dict with a 'role'")
    # Templates test for missing keys, and would print a None.
    message = {key: value for key, value in given.items() if value is not None}
    role = message["role"]
    if role == "assistant":
        message.setdefault("content", message.get("refusal", ""))
    elif role in ("system", "developer", "user", "tool") and "content" not in message:
        raise ValueError(f"a {role} message needs content")
    content = message.get("content", "")
    if isinstance(content, list | tuple) and all(map(is_text_part, content)):
        message["content"] = "\n".join(part[part["type"]] for part in content)
    elif not isinstance(content, str) and role != "tool":  # a result may be data
        raise ValueError(
            f"the content of message {index} must be text, or a list of text and image parts, "
            f"not {reprlib.repr(content)}"
        )
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"the tool_calls of message {index} must be a list")
        message["tool_calls"] = [_copied_call(call) for call in calls]
    return message


def is_text_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return kind in ("text", "refusal") and isinstance(part.get(kind), str)


def _copied_call(call: Any) -> dict[str, Any]:
    function = function_of(call)
    if not isinstance(function.get("name"), str):
        raise ValueError(f"a call needs a name: {reprlib.repr(call)}")
    copy = {key: value for key, value in call.items() if value is not None}
    if function is call:
        copy.pop("function", None)
        return copy
    return copy | {"function": dict(function)}
