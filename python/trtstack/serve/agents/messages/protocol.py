"""The requests of /v1/messages. Fields that change no answer, as `cache_control`, are dropped."""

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


class TextBlock(Typed):
    type: Literal["text"]
    text: str


class Base64Source(Typed):
    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^image/[a-z0-9.+-]{1,32}$")]
    data: str


class UrlSource(Typed):
    type: Literal["url"]
    url: str


class ImageBlock(Typed):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]


class TextSource(Typed):
    type: Literal["text"]
    data: str


class Citations(Model):
    enabled: bool | None = None


class DocumentBlock(Typed):
    type: Literal["document"]
    source: Annotated[TextSource, BY_TYPE]
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class ThinkingBlock(Typed):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(Typed):
    type: Literal["redacted_thinking"]


class ToolUseBlock(Typed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolReferenceBlock(Typed):
    type: Literal["tool_reference"]
    tool_name: str


Content: TypeAlias = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock


class ToolResultBlock(Typed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Content, BY_TYPE]], FAIL_FAST] | str | None = None
    is_error: bool | None = None


class ToolByName(Typed):
    type: Literal["tool_reference"]
    name: str


class ToolChangeBlock(Typed):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolByName, BY_TYPE]


AnyBlock: TypeAlias = Annotated[
    Content
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolUseBlock
    | ToolResultBlock
    | ToolChangeBlock,
    BY_TYPE,
]
_Effort: TypeAlias = Literal["low", "medium", "high", "xhigh", "max"]


class TurnConfig(Model):
    effort: _Effort | None = None


class BlockMessage(Model):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[AnyBlock], FAIL_FAST] | str = ""
    # Of a system message:
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class ClientTool(Typed):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    input_examples: Annotated[list[JsonObject], FAIL_FAST] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class BlockToolChoice(Model):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Model):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0, le=INT32_MAX)
    display: str | None = None


class OutputFormat(Model):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: None = not_supported()


class KeepThinking(Typed):
    """The one edit of a context that changes nothing. Claude Code sends it."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Model):
    edits: Annotated[list[Annotated[KeepThinking, BY_TYPE]], FAIL_FAST] | None = None


class CountTokensRequest(AgentRequest):
    messages: list[BlockMessage] = Field(
        min_length=1, max_length=settings.MAX_MESSAGES, fail_fast=True
    )
    system: Annotated[list[TextBlock], FAIL_FAST] | str | None = None
    tools: (
        Annotated[list[Annotated[ClientTool, BY_TYPE, by_default("custom")]], FEW_TOOLS] | None
    ) = None
    tool_choice: BlockToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # its earlier place
    context_management: ContextManagement | None = None

    mcp_servers: list[Any] | None = not_supported(max_length=0)
    container: None = not_supported()
    compaction: None = not_supported()
    resumption: None = not_supported()
    thread: None = not_supported()

    @property
    def thinks(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=1, le=INT32_MAX)
    stop_sequences: list[Word] | None = Field(default=None, max_length=settings.MAX_STOPS)
