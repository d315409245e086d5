"""How each family of models marks its reasoning, and writes a tool call."""

from collections.abc import Sequence
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, kw_only=True)
class Convention:
    """Calls read `marker before CALL (separator CALL)* after closing`. A CALL is a JSON object."""

    marker: str
    alias: str = ""  # what some of the models write in the marker's place
    arguments_key: str = "arguments"
    before: str = ""
    separator: str | None = None  # None: each call has a marker of its own
    after: str = ""
    closing: str = ""
    bare: bool = False  # an answer that begins with a call needs no marker
    inner_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> list[str]:
        return list(filter(None, (self.marker, self.alias, self.closing, *self.inner_markers)))

    def write(self, calls: Sequence[str]) -> str:
        """The text of a turn that makes these calls."""
        groups = calls if self.separator is None else [self.separator.join(calls)]
        opening = "" if self.bare else self.marker
        return "\n".join(f"{opening}{self.before}{g}{self.after}{self.closing}" for g in groups)


CONVENTIONS = {
    "granite": Convention(
        marker="<|tool_call|>", alias="<tool_call>", before="[", separator=", ", after="]"
    ),
    "hermes": Convention(marker="<tool_call>", before="\n", after="\n", closing="</tool_call>"),
    "llama3_json": Convention(
        marker="<|python_tag|>", arguments_key="parameters", separator="; ", bare=True
    ),
    "mistral": Convention(
        marker="[TOOL_CALLS]",
        before="[",
        separator=", ",
        after="]",
        inner_markers=("[ARGS]", "[CALL_ID]"),
    ),
}
STOCK = CONVENTIONS["hermes"]  # taught to a model whose template has no way that we know


def detect_convention(template: str) -> Convention | None:
    """A template that takes tools shows how their calls are written."""
    if "[TOOL_CALLS]" in template:
        return CONVENTIONS["mistral"]
    if "<tool_call>" in template and not any(tag in template for tag in ("<function=", "<arg_")):
        return CONVENTIONS["hermes"]  # the others put XML between the same tags
    if "<|start_of_role|>" in template and "<|tool_call|>" in template:
        return CONVENTIONS["granite"]
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return CONVENTIONS["llama3_json"]
    return None
