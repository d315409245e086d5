"""How each family of models writes a tool call. The parser and the grammar both read this table."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trtstack.conversation.notations import Json, Literals, Notation, Tags, as_json

NAME, NUMBER = "NAME", "NUMBER"
_TAG = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]|\uff5cDSML\uff5c")


def tags_in(*texts: str) -> list[str]:
    """Whatever in them a tokenizer may have a token for."""
    return list(dict.fromkeys(_TAG.findall(" ".join(texts))))


@dataclass(frozen=True, kw_only=True)
class Convention:
    """Calls read `marker before CALL (separator CALL)* after closing`.

    A CALL is `head ARGUMENTS tail`. By default, that is one JSON object.
    """

    marker: str
    alias: str = ""  # what some of the models write in the marker's place
    before: str = ""
    head: str = '{"name": "NAME", "arguments": '  # NUMBER counts the calls
    notation: Notation = dataclasses.field(default_factory=Json)
    tail: str = "}"
    separator: str | None = None  # None: each call has a marker of its own
    glue: str = "\n"  # before such a marker
    after: str = ""
    closing: str = ""
    bare: bool = False  # an answer that begins with a call needs no marker
    call_id: str = ""  # what the template must be given as a call's id
    also: tuple["Convention", ...] = ()  # read behind the same marker, and never written

    @property
    def is_json_object(self) -> bool:
        return self.head.startswith("{")

    @property
    def opens_with_a_bracket(self) -> bool:
        """Then a marker that a word follows starts no call."""
        starts = ((each.before + each.head).lstrip() for each in (self, *self.also))
        return all(start.startswith(("{", "[", "<")) for start in starts)

    @cached_property
    def markers(self) -> list[str]:
        own = (self.marker, self.alias, self.head, self.tail, self.closing)
        others = (marker for other in self.also for marker in other.markers)
        return tags_in(*own, *dataclasses.astuple(self.notation), *others)

    def head_of(self, name: str) -> tuple[str, str]:
        """The text before NUMBER and after it, which is empty if there is none."""
        before, _, after = self.head.partition(NUMBER)
        return before.replace(NAME, as_json(name)[1:-1] if self.is_json_object else name), after

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of a turn that makes these calls, each a name and its arguments."""
        texts = []
        for number, (name, arguments) in enumerate(calls):
            before, after = self.head_of(name)
            is_writable = isinstance(arguments, dict) or isinstance(self.notation, Json)
            written = self.notation.write(arguments if is_writable else {})
            texts.append(f"{before}{after and f'{number}{after}'}{written}{self.tail}")
        groups = texts if self.separator is None else [self.separator.join(texts)]
        marker, closing = ("", "") if self.bare else (self.marker, self.closing)
        return self.glue.join(f"{marker}{self.before}{g}{self.after}{closing}" for g in groups)


def _deepseek(head: str, tail: str, separator: str) -> Convention:
    """Its tokens are spelt with full-width bars and with U+2581 for a space."""

    def spelt(text: str) -> str:
        return text.replace("|", "\uff5c").replace("_", "\u2581")

    return Convention(
        marker=spelt("<|tool_calls_begin|>"),
        head=spelt(f"<|tool_call_begin|>{head}"),
        tail=spelt(f"{tail}<|tool_call_end|>"),
        separator=separator,
        closing=spelt("<|tool_calls_end|>"),
    )


def _invocations(block: str, prefix: str = "") -> Convention:
    """MiniMax's XML. DeepSeek's has a `prefix` in each tag, and says which values are strings."""
    opening = f'<{prefix}parameter name="KEY"'
    return Convention(
        marker=f"<{prefix}{block}>",
        before="\n",
        head=f'<{prefix}invoke name="NAME">\n',
        notation=Tags(
            opening + (' string="true">' if prefix else ">"),
            f"</{prefix}parameter>",
            "\n",
            f"</{prefix}invoke>",
            prefix and f'{opening} string="false">',
        ),
        tail="",
        separator="\n",
        after="\n",
        closing=f"</{prefix}{block}>",
    )


def _glm(glue: str) -> Convention:
    opening = f"<arg_key>KEY</arg_key>{glue}<arg_value>"
    notation = Tags(opening, "</arg_value>", glue, "</tool_call>")
    return Convention(marker="<tool_call>", head=NAME + glue, notation=notation, tail="", glue=glue)


def _either(first: Convention, *others: Convention) -> Convention:
    return dataclasses.replace(first, also=others)


_DSML = "\uff5cDSML\uff5c"
_LLAMA3 = Convention(
    marker="<|python_tag|>", head='{"name": "NAME", "parameters": ', separator="; ", bare=True
)
# Its template puts the turn's text between the two tags, and the calls after them.
_LLAMA4_JSON = dataclasses.replace(
    _LLAMA3,
    marker="<|python_start|>",
    alias="<|python_end|>",
    separator="",
    closing="<|python_end|>",
)
_LLAMA4_PYTHON = dataclasses.replace(
    _LLAMA4_JSON,
    before="[",
    head=NAME,
    notation=Literals("()", "=", ", "),
    tail="",
    separator=", ",
    after="]",
)
_MISTRAL_LIST = Convention(marker="[TOOL_CALLS]", before="[", separator=", ", after="]")
_MISTRAL_NAMED = [
    Convention(marker="[TOOL_CALLS]", head=head, tail="", glue="")
    for head in ("NAME[ARGS]", "NAME[CALL_ID]NUMBER[ARGS]", NAME)
]
# A turn is a run of messages, and a call is the last. channels.py reads their headers.
HARMONY = Convention(
    marker="<|channel|>commentary",
    head=" to=functions.NAME <|constrain|>json<|message|>",
    tail="",
    glue="<|call|><|start|>assistant",
)
CONVENTIONS = {
    "deepseek_v3": _deepseek("function<|tool_sep|>NAME\n```json\n", "\n```", "\n"),
    "deepseek_v31": _deepseek("NAME<|tool_sep|>", "", ""),
    "deepseek_v32": _invocations("function_calls", _DSML),
    "deepseek_v4": _invocations("tool_calls", _DSML),
    "gemma4": Convention(
        marker="<|tool_call>",
        head="call:NAME",
        notation=Literals("{}", ":", ",", '<|"|>'),
        tail="",
        glue="",
        closing="<tool_call|>",
    ),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "granite": Convention(
        marker="<|tool_call|>", alias="<tool_call>", before="[", separator=", ", after="]"
    ),
    "harmony": HARMONY,
    "hermes": Convention(marker="<tool_call>", before="\n", after="\n", closing="</tool_call>"),
    "kimi_k2": Convention(
        marker="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        separator="",
        closing="<|tool_calls_section_end|>",
        call_id="functions.NAME:NUMBER",
    ),
    "lfm2": dataclasses.replace(
        _LLAMA4_PYTHON, marker="<|tool_call_start|>", closing="<|tool_call_end|>", bare=False
    ),
    "llama3_json": _LLAMA3,
    "llama4_json": _either(_LLAMA4_JSON, _LLAMA4_PYTHON),
    "llama4_pythonic": _either(_LLAMA4_PYTHON, _LLAMA4_JSON),
    "minimax_m2": _invocations("minimax:tool_call"),
    "mistral": _either(_MISTRAL_LIST, *_MISTRAL_NAMED),
    "mistral_v11": _either(*_MISTRAL_NAMED, _MISTRAL_LIST),
    "qwen3_coder": Convention(
        marker="<tool_call>",
        before="\n",
        head="<function=NAME>\n",
        notation=Tags("<parameter=KEY>\n", "\n</parameter>", "\n", "</function>"),
        tail="",
        after="\n",
        closing="</tool_call>",
    ),
}
STOCK = CONVENTIONS["hermes"]  # taught to a model whose template has no way that we know

# The first of these that is found in a template names its convention.
_SIGNS = {
    "harmony": r"<\|channel\|>commentary",
    "mistral_v11": r"\[ARGS\]",
    "mistral": r"\[TOOL_CALLS\]",
    "deepseek_v32": r"\A(?=.*\uff5cDSML\uff5c).*function_calls>",
    "deepseek_v4": r"\uff5cDSML\uff5c",
    "deepseek_v3": r"\A(?=.*tool\u2581sep).*```json",
    "deepseek_v31": r"tool\u2581sep",
    "kimi_k2": r"<\|tool_calls_section_begin\|>",
    "lfm2": r"<\|tool_(call|list)_start\|>|List of tools: \[",
    "minimax_m2": r"<minimax:tool_call>",
    "gemma4": r"<\|tool_call>call:",
    "glm47": r"\A(?=.*<tool_call>).*</arg_key><arg_value>",
    "glm45": r"\A(?=.*<tool_call>).*<arg_key>",
    "qwen3_coder": r"\A(?=.*<tool_call>).*<function=",
    "hermes": r"\A(?!.*<arg_).*<tool_call>",
    "granite": r"\A(?=.*<\|start_of_role\|>).*<\|tool_call\|>",
    "llama3_json": r'\A(?=.*<\|start_header_id\|>).*"parameters"',
    "llama4_json": r'\A(?=.*<\|header_start\|>).*"parameters": ',
    "llama4_pythonic": r"<\|header_start\|>",
}


def detect_convention(template: str) -> Convention | None:
    """A template that takes tools shows how their calls are written."""
    found = (name for name, sign in _SIGNS.items() if re.search(sign, template, re.DOTALL))
    return CONVENTIONS.get(next(found, ""))
