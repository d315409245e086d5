"""Retells a request of /v1/messages as a chat completion."""

import base64
import json
from collections.abc import Sequence
from typing import TypeVar, assert_never

from trtstack.serve.agents.messages import protocol as p
from trtstack.serve.agents.transcript import (
    Transcript,
    function_tool,
    image_part,
    named_function,
    text_part,
)
from trtstack.serve.errors import ApiError
from trtstack.serve.openai.protocol import JsonObject

B = TypeVar("B")

_SIGNED = "trtstack."
# Claude Code's note to Anthropic. It differs between prompts, which would then share no prefix.
_BILLING_NOTE = "x-anthropic-billing-header:"


def signature(omitted: str) -> str:
    """Carries the reasoning that a client did not want to see back to the next turn."""
    return _SIGNED + base64.b64encode(omitted.encode()).decode()


def to_chat(request: p.CountTokensRequest) -> JsonObject:
    messages, shown = _conversation(request)
    choice = request.tool_choice or p.BlockToolChoice(type="auto")
    tools = [
        function_tool(tool.name, _description(tool), tool.input_schema, tool.strict)
        for tool in request.tools or ()
        if shown.get(tool.name, not tool.defer_loading or tool.name == choice.name)
    ]
    chat = request.chat_fields() | {
        "messages": messages,
        "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
        "tools": tools,
        "tool_choice": _tool_choice(choice),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }
    config = request.output_config or p.OutputConfig()
    if (wanted := config.format or request.output_format) is not None:
        chat["response_format"] = {"type": "json_schema", "schema": wanted.json_schema}
    configs = [message.output_config for message in request.messages]
    configs.insert(0, config)
    efforts = [each.effort for each in configs if each is not None and each.effort is not None]
    if not request.thinks:
        chat["reasoning_effort"] = "none"
    elif efforts:
        chat["reasoning_effort"] = "high" if efforts[-1] in ("xhigh", "max") else efforts[-1]
    elif isinstance(given := chat.get("chat_template_kwargs") or {}, dict):
        chat["chat_template_kwargs"] = {"enable_thinking": True, "thinking": True, **given}
    return chat


def _conversation(request: p.CountTokensRequest) -> tuple[list[JsonObject], dict[str, bool]]:
    """Also says which tools the messages have brought in, or taken away."""
    transcript, shown = Transcript(), dict[str, bool]()
    system = [each for each in _blocks(request.system) if not _is_billing_note(each)]
    if system:
        transcript.say("system", [_part(block) for block in system])
    roles = [message.role for message in request.messages]
    last_question = max((at for at, role in enumerate(roles) if role == "user"), default=0)
    for at, message in enumerate(request.messages):
        is_cleared = message.clear_at == "next_user_message" and at < last_question
        for block in _blocks(message.content):
            match block:
                case p.ThinkingBlock():
                    transcript.reason(block.thinking or _omitted(block.signature or ""))
                case p.RedactedThinkingBlock():
                    pass  # only its maker can read it
                case p.ToolUseBlock():
                    transcript.call(block.id, block.name, block.input)
                case p.ToolResultBlock():
                    content = _blocks(block.content)
                    found = (each for each in content if isinstance(each, p.ToolReferenceBlock))
                    shown |= {each.tool_name: True for each in found}
                    failure = [text_part("The call failed.")] if block.is_error else []
                    transcript.result(block.tool_use_id, [*failure, *map(_part, content)])
                case p.ToolChangeBlock():
                    shown[block.tool.name] = block.type == "tool_addition"
                case _ if not is_cleared:
                    transcript.say(message.role, [_part(block)])
    return transcript.messages(), shown


def _blocks(content: list[B] | str | None) -> Sequence[B | p.TextBlock]:
    if isinstance(content, list):
        return content
    return [p.TextBlock(type="text", text=content)] if content else []


def _is_billing_note(block: p.TextBlock) -> bool:
    return block.text.startswith(_BILLING_NOTE) and "\n" not in block.text.strip()


def _part(block: p.Content) -> JsonObject:
    match block:
        case p.TextBlock():
            return text_part(block.text)
        case p.ImageBlock(source=source):
            if isinstance(source, p.UrlSource):
                return image_part(source.url)
            return image_part(f"data:{source.media_type};base64,{source.data}")
        case p.DocumentBlock():
            if block.citations and block.citations.enabled:
                raise ApiError("citations are not supported", code="unsupported_parameter")
            texts = (block.title, block.context, block.source.data)
            return text_part("\n".join(filter(None, texts)))
        case p.ToolReferenceBlock():
            return text_part(f"You can now call {block.tool_name}.")
    assert_never(block)


def _omitted(signed: str) -> str:
    if not signed.startswith(_SIGNED):
        return ""  # another server's
    try:
        return base64.b64decode(signed.removeprefix(_SIGNED), validate=True).decode()
    except ValueError:
        raise ApiError("the signature of a thinking block has been changed") from None


def _description(tool: p.ClientTool) -> str | None:
    if not tool.input_examples:
        return tool.description
    examples = json.dumps(tool.input_examples, ensure_ascii=False)
    return f"{tool.description or ''}\nExamples of its input: {examples}".lstrip()


def _tool_choice(choice: p.BlockToolChoice) -> JsonObject | str:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise ApiError("a tool_choice of the type 'tool' needs a name", param="tool_choice")
    return named_function(choice.name)
