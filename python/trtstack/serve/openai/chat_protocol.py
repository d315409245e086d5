"""The requests that hold a conversation."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from trtstack.serve import settings
from trtstack.serve.openai.protocol import (
    GenerationRequest,
    JsonObject,
    Model,
    ModelRequest,
    not_supported,
)


class TextPart(Model):
    type: Literal["text"]
    text: str


class RefusalPart(Model):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Model):
    url: str
    detail: str | None = None


class ImagePart(Model):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FunctionCall(Model):
    name: str
    arguments: str | JsonObject


class ToolCall(Model):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Annotated[list[TextPart | ImagePart | RefusalPart], Field(fail_fast=True)] | str | None
    ) = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Function(Model):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Model):
    type: Literal["function"]
    function: Function


class FunctionName(Model):
    name: str


class NamedToolChoice(Model):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Model):
    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice] = Field(max_length=settings.MAX_TOOLS)


class AllowedToolsChoice(Model):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


_ToolChoice: TypeAlias = Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice
_Messages: TypeAlias = Annotated[
    list[Message], Field(min_length=1, max_length=settings.MAX_MESSAGES, fail_fast=True)
]


class TemplateOptions(ModelRequest):
    tools: list[Tool] | None = Field(default=None, max_length=settings.MAX_TOOLS)
    tool_choice: _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: str | None = None

    chat_template: None = not_supported()  # a template is a program: only the operator gives one
    documents: None = not_supported()

    def conversation(self) -> dict[str, Any]:
        """The arguments of `LLM.chat_prompt`, for a request with messages."""
        names = {"messages", *TemplateOptions.model_fields} - {"model"}
        given = self.model_dump(include=names, exclude_none=True)
        return {"tool_choice": "auto", **given, "tools": given.get("tools") or None}


class ChatRequest(GenerationRequest, TemplateOptions):
    messages: _Messages
    include_reasoning: bool | None = None
    store: bool | None = None  # nothing is kept, and no answer depends on that
    prediction: JsonObject | None = None  # it can change only the speed
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=settings.MAX_TOP_LOGPROBS)

    echo: Literal[False] | None = not_supported()
    separate_reasoning: Literal[True] | None = not_supported()
    stream_reasoning: Literal[True] | None = not_supported()
    reasoning_format: Literal["auto", "deepseek"] | None = not_supported()
    parse_tool_calls: Literal[True] | None = not_supported()
    modalities: list[Literal["text"]] | None = not_supported(max_length=1)
    verbosity: Literal["medium"] | None = not_supported()
    function_call: Literal["none"] | None = not_supported()
    functions: None = not_supported()
    audio: None = not_supported()
    moderation: None = not_supported()
    web_search_options: None = not_supported()


class TokenizeRequest(TemplateOptions):
    """Has either `prompt` or `messages`."""

    prompt: str | None = None
    messages: _Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
