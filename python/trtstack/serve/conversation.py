"""From OpenAI's messages to the prompt that the model's template makes of them."""

from collections.abc import Sequence
from typing import Any

from trtstack.llm import LLM
from trtstack.serve import reasoning
from trtstack.serve.body import parse_json
from trtstack.serve.chat_protocol import Message, TemplateOptions, ToolCall
from trtstack.serve.errors import ApiError
from trtstack.serve.preparation import require_tokenizer
from trtstack.serve.settings import Settings
from trtstack.serve.tool_conventions import CONVENTIONS, detect_convention


class ChatFormat:
    """How the served model converses: its template, its tool calls and its reasoning."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._llm = llm
        self._template = settings.chat_template
        self._source = self._template or "".join(
            llm.tokenizer.chat_templates.values() if llm.tokenizer else ()
        )
        self.convention = CONVENTIONS.get(settings.tool_call_parser)
        if settings.tool_call_parser == "auto":
            self.convention = detect_convention(self._source)
        self.reasons = settings.reasoning_parser == "think"
        if settings.reasoning_parser == "auto":
            self.reasons = reasoning.OPEN in self._source or reasoning.CLOSE in self._source

    @property
    def shows_tools(self) -> bool:
        return "tools" in self._source

    def render(
        self, messages: Sequence[Message], options: TemplateOptions, *, has_grammar: bool = False
    ) -> str:
        """A grammar binds from the answer's first token, so the prompt must invite no reasoning."""
        tokenizer = require_tokenizer(self._llm)
        if not self._source:
            raise ApiError(
                "this model has no chat template: "
                "use /v1/completions, or start the server with --chat-template"
            )
        plain = [self._plain(message) for message in messages]
        if self.convention is not None and self.convention.one_call_a_turn:
            plain = _one_call_a_turn(plain)
        variables = self._variables(options)
        if has_grammar and "enable_thinking" in self._source:
            _turn_thinking_off(variables)
        tools = [tool.model_dump(exclude_none=True) for tool in options.tools or ()]
        text = tokenizer.render_chat(
            plain,
            add_generation_prompt=(
                options.add_generation_prompt is not False and not options.continue_final_message
            ),
            tools=tools or None,
            chat_template=self._template,
            variables=variables,
        )
        return _cut_after(text, plain[-1]["content"]) if options.continue_final_message else text

    def _variables(self, options: TemplateOptions) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if (effort := options.reasoning_effort) is not None:
            if "reasoning_effort" in self._source:
                variables["reasoning_effort"] = effort
            elif effort == "none" and (not self.reasons or "enable_thinking" in self._source):
                variables["enable_thinking"] = False
            else:
                raise ApiError(
                    "reasoning_effort is not supported by this model's chat template",
                    param="reasoning_effort",
                    code="unsupported_parameter",
                )
        return variables | (options.chat_template_kwargs or {})

    def _plain(self, message: Message) -> dict[str, Any]:
        role, content = message.role, message.content
        if content is None and role != "assistant":
            raise ApiError(f"a {role} message needs content", param="messages")
        if isinstance(content, list):
            content = "\n".join(part.text for part in content)
        return {
            "role": "system" if role == "developer" and role not in self._source else role,
            "content": content or "",
            "name": message.name,
            "tool_calls": [_plain_call(call) for call in message.tool_calls or ()] or None,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": message.reasoning_content or message.reasoning,
        }


def _turn_thinking_off(variables: dict[str, Any]) -> None:
    if variables.setdefault("enable_thinking", False):
        raise ApiError(
            "enable_thinking cannot go with a response format, or with a forced or strict tool",
            param="chat_template_kwargs",
        )


def _one_call_a_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Retells a turn of several calls as a turn for each, followed by its own result."""
    told: list[dict[str, Any]] = []
    untold: dict[object, dict[str, Any]] = {}  # turns that await their results, by call id
    for message in messages:
        if message["role"] != "tool":
            told += untold.values()
            untold = {}
        elif (turn := untold.pop(message["tool_call_id"], None)) is not None:
            told.append(turn)
        calls = message["tool_calls"] or ()
        if len(calls) < 2:
            told.append(message)
        elif len({call.get("id") for call in calls}) < len(calls):  # no result can be matched
            told += [message | {"tool_calls": [call]} for call in calls]
        else:
            untold = {call.get("id"): message | {"tool_calls": [call]} for call in calls}
    return [*told, *untold.values()]


def _plain_call(call: ToolCall) -> dict[str, Any]:
    """OpenAI sends the arguments as text, and templates expect an object."""
    plain = call.model_dump(exclude_none=True)
    if isinstance(arguments := call.function.arguments, str):
        name = f"the arguments text of the call of {call.function.name[:128]}"
        plain["function"]["arguments"] = parse_json(arguments or "{}", name)
    return plain


def _cut_after(prompt: str, final_content: str) -> str:
    for content in (final_content, final_content.strip()):  # a template may trim it
        if content and (start := prompt.rfind(content)) >= 0:
            return prompt[: start + len(content)]
    raise ApiError(
        "continue_final_message needs a final message whose text the template shows",
        param="continue_final_message",
    )
