"""Gathers blocks or items into the messages of a chat completion."""

from typing import Any

from trtstack.serve.openai.protocol import JsonObject


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


def function_tool(
    name: str, description: str | None, parameters: JsonObject | None, strict: bool | None
) -> JsonObject:
    inside = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {**inside, "strict": strict or None}}


def named_function(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name}}


class Transcript:
    """What one role says in a row is one message, since many templates want turns to alternate."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    def say(self, role: str, parts: list[JsonObject]) -> None:
        self._turn(role)["content"] += parts

    def reason(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | JsonObject) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def result(self, call_id: str | None, parts: list[JsonObject]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def messages(self) -> list[JsonObject]:
        return [
            each | {"reasoning": "\n\n".join(each["reasoning"])} if "reasoning" in each else each
            for each in self._messages
        ]

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]
