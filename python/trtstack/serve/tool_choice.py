"""What a request's `tools` and `tool_choice` ask for."""

from dataclasses import dataclass
from typing import Any

from trtstack.llm import StructuredOutputsParams
from trtstack.serve.body import parse_json
from trtstack.serve.chat_protocol import ChatRequest, NamedToolChoice
from trtstack.serve.conversation import ChatFormat
from trtstack.serve.errors import ApiError
from trtstack.serve.tool_conventions import CONVENTIONS, Convention, call_grammar
from trtstack.text import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    convention: Convention
    functions: dict[str, dict[str, Any] | None]  # the schema of each that may be called
    forced: bool
    strict: bool
    several: bool

    @classmethod
    def of(cls, request: ChatRequest, chat_format: ChatFormat) -> "ToolUse | None":
        """None if the answer can hold no calls."""
        choice = request.tool_choice or "auto"
        offered = [tool.function for tool in request.tools or ()]
        if choice == "none" or (choice == "auto" and not offered):
            return None
        if len({function.name for function in offered}) < len(offered):
            raise ApiError("two tools have the same name", param="tools")
        if isinstance(choice, NamedToolChoice):
            offered = [function for function in offered if function.name == choice.function.name]
        if not offered:
            raise ApiError("tool_choice asks for a tool that is not in tools", param="tool_choice")
        if choice == "auto" and not (chat_format.convention and chat_format.shows_tools):
            raise ApiError(
                "this model's chat template has no known way to call tools: set tool_choice to "
                "'required' or a name, or start the server with --chat-template and "
                "--tool-call-parser",
                param="tool_choice",
            )
        return cls(
            convention=chat_format.convention or CONVENTIONS["hermes"],
            functions={function.name: function.parameters for function in offered},
            forced=choice != "auto",
            strict=any(function.strict for function in offered),
            several=request.parallel_tool_calls is not False and isinstance(choice, str),
        )

    def constrain(
        self, answer: StructuredOutputsParams | None, tokenizer: Tokenizer
    ) -> StructuredOutputsParams | None:
        """`answer` is the format of an answer that calls nothing."""
        if not (self.forced or self.strict or answer):
            return None
        grammar = call_grammar(
            self.convention,
            tokenizer,
            self.functions,
            several=self.several,
            or_text=not self.forced,
            or_json=_schema(answer) if answer and not self.forced else None,
        )
        return StructuredOutputsParams(grammar=grammar)


def _schema(answer: StructuredOutputsParams) -> dict[str, Any]:
    schema = {"type": "object"} if answer.json_object else answer.json
    if isinstance(schema, str):
        schema = parse_json(schema, "the schema")
    if not isinstance(schema, dict):
        raise ApiError("tools go with a JSON Schema object, but not a regex, choice or grammar")
    return schema
