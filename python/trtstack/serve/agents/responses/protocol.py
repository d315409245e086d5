"""The requests of /v1/responses. Fields that change no answer, as an item's `id`, are dropped."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from trtstack.serve import settings
from trtstack.serve.agents.protocol import (
    BY_TYPE,
    FAIL_FAST,
    FEW_TOOLS,
    AgentRequest,
    ToolName,
    Typed,
    by_default,
)
from trtstack.serve.openai.protocol import INT32_MAX, JsonObject, Model, Word, not_supported


class TextContent(Typed):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalContent(Typed):
    type: Literal["refusal"]
    refusal: str


class ImageContent(Typed):
    type: Literal["input_image"]
    file_id: None = not_supported()
    image_url: str
    detail: Word | None = None


Part: TypeAlias = Annotated[TextContent | RefusalContent | ImageContent, BY_TYPE]
Content: TypeAlias = Annotated[list[Part], FAIL_FAST] | str


class MessageItem(Typed):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningText(Model):
    text: str


class ReasoningItem(Typed):
    type: Literal["reasoning"]
    content: Annotated[list[ReasoningText], FAIL_FAST] | None = None
    summary: Annotated[list[ReasoningText], FAIL_FAST] | None = None


class CallItem(Typed):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class CallOutputItem(Typed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content


Item: TypeAlias = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem,
    BY_TYPE,
    by_default("message"),
]


class History(Model):
    """The items of a stored response, and of all before it."""

    items: list[Item]


class FunctionTool(Typed):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class InputFormat(Model):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Typed):
    """Its input is any text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None


class NamespaceTool(Typed):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[Annotated[FunctionTool | CustomTool, BY_TYPE]], FEW_TOOLS]


class WebSearchTool(Typed):
    """Codex offers it unasked, with no access to the web. Then it has nothing to search here."""

    type: Literal["web_search"]
    external_web_access: bool | None = None


AnyTool: TypeAlias = Annotated[FunctionTool | CustomTool | NamespaceTool | WebSearchTool, BY_TYPE]


class ChosenTool(Typed):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ChosenTools(Typed):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[ChosenTool, BY_TYPE]], FEW_TOOLS]


class TextFormat(Model):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    strict: bool | None = None
    json_schema: JsonObject | None = Field(default=None, alias="schema")


class TextConfig(Model):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = not_supported()


class ReasoningConfig(Model):
    effort: Word | None = None
    summary: Word | None = None  # none is made: the reasoning itself is given
    mode: Literal["standard"] | None = not_supported()


_Choice: TypeAlias = Annotated[ChosenTool | ChosenTools, BY_TYPE]
_Metadata: TypeAlias = dict[
    Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]
]


class ResponsesRequest(AgentRequest):
    input: (
        Annotated[list[Item], Field(max_length=settings.MAX_INPUT_ITEMS, fail_fast=True)]
        | str
        | None
    ) = None
    instructions: str | None = None
    previous_response_id: Word | None = None
    store: bool | None = None
    max_output_tokens: int | None = Field(default=None, ge=1, le=INT32_MAX)
    tools: Annotated[list[AnyTool], FEW_TOOLS] | None = None
    tool_choice: _Choice | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: Annotated[list[Word], Field(max_length=16)] | None = None
    metadata: Annotated[_Metadata, Field(max_length=16, fail_fast=True)] | None = None

    background: bool | None = not_supported()
    truncation: Literal["disabled"] | None = not_supported()
    top_logprobs: int | None = not_supported(ge=0, le=0)
    context_management: list[Any] | None = not_supported(max_length=0)
    conversation: None = not_supported()
    prompt: None = not_supported()
    moderation: None = not_supported()
