"""Retells a request of /v1/responses as a chat completion."""

from collections.abc import Iterator
from typing import NamedTuple

from trtstack.serve.agents.responses import protocol as p
from trtstack.serve.agents.responses.store import ResponseStore
from trtstack.serve.agents.transcript import (
    Transcript,
    function_tool,
    image_part,
    named_function,
    text_part,
)
from trtstack.serve.body import parse_body
from trtstack.serve.errors import ApiError
from trtstack.serve.openai.protocol import JsonObject
from trtstack.serve.settings import MAX_VALUES

CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


class Offered(NamedTuple):
    tool: p.FunctionTool | p.CustomTool
    namespace: p.NamespaceTool | None

    @property
    def name(self) -> str:
        """As the model knows it."""
        return _flat_name(self.tool.name, self.namespace.name if self.namespace else None)


def all_items(
    store: ResponseStore, credential: bytes | None, request: p.ResponsesRequest
) -> list[p.Item]:
    """Those of the previous responses, and then its own."""
    own = request.input or []
    if isinstance(own, str):
        own = [p.MessageItem(role="user", content=own)]
    if request.previous_response_id is None:
        return own
    history = store.get(credential, request.previous_response_id).history
    return [*parse_body(history, p.History, MAX_VALUES).items, *own]


def offered_tools(request: p.ResponsesRequest) -> Iterator[Offered]:
    for index, tool in enumerate(request.tools or ()):
        if isinstance(tool, p.NamespaceTool):
            yield from (Offered(member, tool) for member in tool.tools)
        elif not isinstance(tool, p.WebSearchTool):
            yield Offered(tool, None)
        elif tool.external_web_access is not False:
            raise ApiError(
                "the hosted tool 'web_search' is not supported: leave it out, or in Codex set "
                'web_search = "disabled"',
                param=f"tools[{index}]",
                code="unsupported_parameter",
            )


def to_chat(request: p.ResponsesRequest, items: list[p.Item]) -> JsonObject:
    if "message.output_text.logprobs" in (request.include or ()):
        message = "log-probabilities are not supported here: use /v1/chat/completions"
        raise ApiError(message, param="include", code="unsupported_parameter")
    if request.background:
        message = "background is not supported"
        raise ApiError(message, param="background", code="unsupported_parameter")
    if not items:
        raise ApiError("input must hold some text, or one or more items", param="input")
    return request.chat_fields() | {
        "messages": _messages(request.instructions, items),
        "tools": list(map(_function, offered_tools(request))),
        "tool_choice": _tool_choice(request.tool_choice),
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning_effort": request.reasoning.effort if request.reasoning else None,
        "response_format": _response_format(request.text.format if request.text else None),
    }


def _messages(instructions: str | None, items: list[p.Item]) -> list[JsonObject]:
    transcript = Transcript()
    if instructions:
        transcript.say("system", [text_part(instructions)])
    for item in items:
        match item:
            case p.MessageItem():
                transcript.say(item.role, _parts(item.content))
            case p.ReasoningItem():
                for each in item.content or item.summary or ():
                    transcript.reason(each.text)
            case p.FunctionCallItem():
                transcript.call(item.call_id, _flat_name(item.name, item.namespace), item.arguments)
            case p.CustomCallItem():
                arguments = {CUSTOM_INPUT: item.input}
                transcript.call(item.call_id, _flat_name(item.name, item.namespace), arguments)
            case p.CallOutputItem():
                transcript.result(item.call_id, _parts(item.output))
    return transcript.messages()


def _parts(content: p.Content) -> list[JsonObject]:
    return [text_part(content)] if isinstance(content, str) else list(map(_part, content))


def _part(part: p.Part) -> JsonObject:
    if isinstance(part, p.ImageContent):
        return image_part(part.image_url, part.detail)
    return text_part(part.text if isinstance(part, p.TextContent) else part.refusal)


def _flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def _function(offered: Offered) -> JsonObject:
    tool, namespace = offered
    is_first = namespace is not None and tool is namespace.tools[0]
    texts = [namespace.description if namespace and is_first else None, tool.description]
    if isinstance(tool, p.FunctionTool):
        parameters, strict = tool.parameters, tool.strict
    else:
        parameters, strict = _CUSTOM_PARAMETERS, False
        if tool.format is not None and tool.format.definition:
            texts += [f"The input must match this {tool.format.syntax}:", tool.format.definition]
    return function_tool(offered.name, "\n".join(filter(None, texts)) or None, parameters, strict)


def _tool_choice(choice: p.ChosenTool | p.ChosenTools | str | None) -> JsonObject | str | None:
    if isinstance(choice, p.ChosenTool):
        return named_function(_flat_name(choice.name, choice.namespace))
    if isinstance(choice, p.ChosenTools):
        allowed = {"mode": choice.mode, "tools": list(map(_tool_choice, choice.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice


def _response_format(wanted: p.TextFormat | None) -> JsonObject | None:
    if wanted is None:
        return None
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise ApiError("text.format needs a schema", param="text.format.schema")
    named = {"schema": wanted.json_schema, "strict": wanted.strict}
    return {"type": wanted.type, "json_schema": named}
