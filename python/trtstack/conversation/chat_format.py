"""From messages and tools to the prompt that the model's template makes of them."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trtstack.conversation.conventions import (
    CONVENTIONS,
    HARMONY,
    STOCK,
    detect_convention,
    tags_in,
)
from trtstack.conversation.fitting import fit
from trtstack.conversation.image_parts import mark_images, with_image_parts
from trtstack.conversation.mask import Mask
from trtstack.conversation.messages import Message, functions_called, json_object, plain_messages
from trtstack.conversation.reasoning_tags import (
    HARMONY_ANALYSIS,
    REASONING_TAGS,
    THINK,
    ReasoningTags,
    detect_reasoning,
)
from trtstack.conversation.template import plain_data, render
from trtstack.conversation.tools import Tool, ToolChoice, choose_tools, with_every_field
from trtstack.conversation.traits import Traits
from trtstack.conversation.turn import Turn
from trtstack.images import NO_TOWER, ImageFormat, Picture
from trtstack.text import Tokenizer
from trtstack.text.control_tokens import ControlTokens

# A tag that a sentence speaks of, as in "between '<code>' and '</code>' tags", marks no turn.
_MENTION = re.compile(r"(?<=\w )'</?\w+>'(?= \w)")


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]
    turn: Turn | None  # None: the output is all answer
    pictures: Sequence[Picture] = ()  # whose tokens it has


class ChatFormat:
    """How a model converses: its template, its tool calls and its reasoning. Thread-safe.

    `chat_template` is the name of one of the model's templates, or Jinja source. With
    `trust_special_tokens`, a message may hold control tokens, and so write turns of its own.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        chat_template: str | None = None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        trust_special_tokens: bool = False,
        images: ImageFormat | None = None,
    ) -> None:
        if tool_call_parser not in (parsers := ["auto", *CONVENTIONS]):
            raise ValueError(f"tool_call_parser is one of {parsers}, not {tool_call_parser!r}")
        if reasoning_parser not in (parsers := ["auto", *REASONING_TAGS, "none"]):
            raise ValueError(f"reasoning_parser is one of {parsers}, not {reasoning_parser!r}")
        self._tokenizer = tokenizer
        self._chat_template = chat_template
        self._trusts = trust_special_tokens
        self._images = images
        self._study = functools.lru_cache(8)(
            functools.partial(_Template, tokenizer, tool_call_parser, reasoning_parser)
        )

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
    ) -> ChatPrompt:
        """Raises TooManyTokens early for a prompt that is well beyond `max_tokens`."""
        template = self._study(self._source(chat_template or self._chat_template, tools))
        if isinstance(tools, str | Mapping) or not isinstance(chat_template_kwargs, Mapping | None):
            raise ValueError("tools must be a list, and chat_template_kwargs a dict")
        variables = template.effort_variables(reasoning_effort) | dict(chat_template_kwargs or {})
        messages, pictures = mark_images(messages)
        if pictures and self._images is None:
            raise ValueError(NO_TOWER)
        plain = self._with_arguments(plain_messages(messages), max_tokens)
        data = plain_data([plain, tools, variables])
        use = choose_tools(
            data[1] or (), tool_choice, template.convention, several=parallel_tool_calls
        )

        mask = Mask(template.masked_tokens, [template.traits.source, data])
        try:
            told, tools, variables = mask.apply(data)
        except RecursionError:
            raise ValueError("the messages or tools are nested too deeply") from None
        for message, original in zip(told, data[0], strict=True):
            if message["role"] == "assistant":  # the model's own words may hold its own tags
                message["content"] = mask.apply(original["content"], keep=template.tags)
        final = told[-1].get("content", "")
        if continue_final_message:
            if not isinstance(final, str):
                raise ValueError("continue_final_message needs a final message of text")
            told[-1]["content"] = f"{final}{mask.end} "

        if tools and template.traits.needs_whole_tools:
            tools = [tool | {"function": with_every_field(tool)} for tool in tools]

        # Left to itself, a template shows tools its own way, even if we cannot read the calls.
        teaches = use is not None and not (
            template.traits.shows_tools and (template.is_understood or tool_choice is None)
        )
        fitted = fit(
            told,
            template.traits,
            template.convention,
            described=(tools or ()) if teaches else (),
            own_calls=template.traits.shows_calls and (not teaches or template.is_understood),
        )
        if pictures:
            fitted, pictures = with_image_parts(fitted, pictures)
        context = {
            "tools": None if teaches else tools,
            "documents": None,
            **self._tokenizer.named_tokens,
            **variables,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "messages": fitted,
        }
        masked = mask.unescape(render(template.traits.source, context))
        if pictures and self._images:
            masked = self._images.expand(masked, pictures, self._tokenizer, max_tokens)
        begun = ""
        if continue_final_message:
            masked = _cut_at(masked, mask.end)
            begun = final if told[-1]["role"] == "assistant" else ""
        tags = template.reasoning_tags
        reasoning = _reasoning_before(masked, begun, tags) if template.reasons else None
        must_close = reasoning_effort == "none" and template.always_reasons
        if must_close and context["add_generation_prompt"] and reasoning in ("not begun", "open"):
            masked, reasoning = masked + tags.to_close(is_open=reasoning == "open"), "closed"

        text = mask.remove(masked)
        turn = Turn(reasoning=reasoning, tags=tags, tools=use, begun=mask.remove(begun))
        if self._trusts:
            token_ids = self._tokenizer.encode(
                text, add_special_tokens=False, max_tokens=max_tokens
            )
        else:
            token_ids = template.control_tokens.encode(text, masked, max_tokens)
        return ChatPrompt(text, token_ids, turn if turn.markers else None, pictures)

    @property
    def default_template(self) -> str | None:
        """The source of the one that is used where a request names none."""
        has_one = self._chat_template or self._tokenizer.has_chat_template
        return self._source(self._chat_template, None) if has_one else None

    def _source(self, requested: str | None, tools: object) -> str:
        if requested is not None and "{" in requested:
            return requested
        templates = self._tokenizer.chat_templates
        uses_tools = tools is not None and "tool_use" in templates
        if (name := requested or ("tool_use" if uses_tools else "default")) in templates:
            return templates[name]
        if not templates:
            raise ValueError("this model has no chat template: give one, or use a plain prompt")
        raise ValueError(
            f"this model has no chat template named {name!r}; it has {sorted(templates)}"
        )

    def _with_arguments(self, messages: list[Message], max_tokens: int | None) -> list[Message]:
        """OpenAI sends a call's arguments as text, and templates expect an object."""
        functions = [f for f in functions_called(messages) if isinstance(f.get("arguments"), str)]
        if max_tokens is not None:  # parsed, they can take forty times the memory
            texts = "".join(function["arguments"] for function in functions)
            self._tokenizer.check_length(texts, max_tokens)
        for function in functions:
            if (arguments := json_object(function["arguments"] or "{}")) is not None:
                function["arguments"] = arguments
        return messages


class _Template:
    """What follows from one template's source."""

    def __init__(
        self, tokenizer: Tokenizer, tool_call_parser: str, reasoning_parser: str, source: str
    ) -> None:
        self.traits = Traits(source, tokenizer.named_tokens)
        self._known = CONVENTIONS.get(tool_call_parser) or detect_convention(source)
        self.convention = self._known or STOCK
        tags = REASONING_TAGS.get(reasoning_parser) or detect_reasoning(source)
        self.reasons = tags is not None and reasoning_parser != "none"
        self.reasoning_tags = tags = tags or THINK
        if (tags is HARMONY_ANALYSIS) != (self.convention is HARMONY):
            raise ValueError("choose harmony for both tool calls and reasoning, or for neither")
        has_switch = "enable_thinking" in source or "reasoning_effort" in source
        self.always_reasons = not has_switch or self.convention is HARMONY
        # Harmony's tags begin and end turns too, so no message may hold them.
        own = [*tags_in(tags.opening, tags.closing), *self.convention.markers]
        self.tags = [] if self.convention is HARMONY else own

        # Some tokenizers do not call the tokens of their roles special.
        written = _MENTION.sub("", source) + self.traits.sample
        controls = [
            text
            for text, token_id in tokenizer.added_ids.items()
            if token_id in tokenizer.special_ids
            or (text[0] in "<[" and text in written and text not in self.tags)
        ]
        self.control_tokens = ControlTokens(tokenizer, controls)
        self.masked_tokens = [*controls, tags.opening]

    @functools.cached_property
    def is_understood(self) -> bool:
        """False if it has tags of its own for calls, between which we cannot read."""
        if self._known is not None:
            return True
        traits, tags = self.traits, [STOCK.marker, *self.control_tokens.tokens]
        return not any(tag in traits.call_sample and tag not in traits.sample for tag in tags)

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """A model with no such setting thinks as much as it does."""
        if effort is None:
            return {}
        thinks = effort != "none"
        if self.convention is HARMONY and effort in ("none", "minimal"):
            effort = "low"
        return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}


def _cut_at(prompt: str, end: str) -> str:
    """`end` and a space follow the final text. A template that trims the space trims the text."""
    before, found, after = prompt.rpartition(end)
    if not found:
        raise ValueError("continue_final_message needs a final message that the template shows")
    return before if after.startswith(" ") else before.rstrip()


def _reasoning_before(
    masked: str, begun: str, tags: ReasoningTags
) -> Literal["not begun", "open", "closed"]:
    """As the template left it, before any text of the final message."""
    end = masked.rstrip().removesuffix(begun.strip()).rstrip()
    if begun.strip() and not masked.rstrip().endswith(begun.strip()):  # the template rearranged it
        return "not begun"
    if end.endswith(tags.opening):
        return "open"
    is_closed = end.endswith(tags.closing) and tags is not HARMONY_ANALYSIS  # or any other message
    return "closed" if is_closed else "not begun"
