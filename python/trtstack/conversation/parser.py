"""Separates an assistant's turn into reasoning, text and tool calls, as it is generated."""

import json
import re
from typing import Any

from trtstack.conversation.conventions import END_THINK, THINK
from trtstack.conversation.json_prefix import JsonPrefix
from trtstack.conversation.messages import json_object
from trtstack.conversation.parts import Kind, Part, ToolCall, new_call_id
from trtstack.conversation.scanner import Reading, Scanner
from trtstack.conversation.tools import ToolUse
from trtstack.conversation.turn import Turn

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*'
)
# Mistral's newer form: the name, then the bare arguments.
_BARE_NAME = re.compile(r"([\w.:/-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
_IN_BARE_NAME = re.compile(r"[\w.:/\[\]\s-]")
_LONGEST_BARE_NAME = 256
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}


class TurnParser:
    """The result does not depend on how the text is cut into pieces.

    Reasoning counts only at the start. What turns out to be no call is read again as text, so a
    sound call behind it is found. With `partial_calls`, arguments are given out as they come, and
    what was given of a bad call stays given; without, a call is given once it is whole.
    """

    def __init__(self, turn: Turn, *, partial_calls: bool = False) -> None:
        self.is_reasoning = False
        self._turn = turn
        self._partial_calls = partial_calls
        self._scanner = Scanner(turn.begun)
        self._was_cut = False
        self._has_called = False
        self._in_bad_list = False  # calls may still follow, behind a separator
        self._steps = self._read_turn()
        next(self._steps)

    def push(self, text: str) -> list[Part]:
        self._scanner.extend(text)
        next(self._steps, None)
        return self._scanner.take_parts()

    def finish(self, text: str = "", *, cut: bool = False) -> list[Part]:
        """`cut`: the model was not done, so an unfinished call is still a call."""
        self._scanner.ended, self._was_cut = True, cut
        return self.push(text)

    def _read_turn(self) -> Reading[None]:
        scanner, tools = self._scanner, self._turn.tools
        is_unclosed = False
        if self._turn.reasoning:
            is_unclosed = yield from self._read_reasoning()
            self.is_reasoning = False
        if tools is None:
            yield from scanner.mark_the_rest(Kind.TEXT)
            return
        convention = tools.convention
        if convention.bare:
            yield from scanner.skip()
            yield from self._read_calls(tools, "")
        separator = (convention.separator or "").strip()
        stops = convention.marker[0] + convention.alias[:1] + END_THINK[0] + separator
        while True:
            yield from scanner.skip()
            if (yield from self._read_calls(tools, convention.marker)) or (
                convention.alias and (yield from self._read_calls(tools, convention.alias))
            ):
                self._in_bad_list = False
            elif (
                self._in_bad_list and separator and (yield from self._read_calls(tools, separator))
            ):
                pass
            elif is_unclosed and (yield from scanner.literal(END_THINK)):
                is_unclosed = False
                yield from scanner.skip()
                scanner.mark(Kind.MARKUP)
            elif (yield from scanner.peek()):
                scanner.advance(until=stops)
                scanner.mark(Kind.TEXT)
            else:
                return scanner.mark(Kind.TEXT)

    def _read_reasoning(self) -> Reading[bool]:
        """Returns whether a call ended it, in place of its tag."""
        scanner, tools = self._scanner, self._turn.tools
        self.is_reasoning = self._turn.reasoning == "open"
        if self._turn.bound and not (self.is_reasoning or self._turn.begun.strip()):
            # The grammar opens it with the very first text. Anything else fits the format.
            self.is_reasoning = yield from scanner.literal(self._turn.begun + THINK)
            if not self.is_reasoning:
                return False
        yield from scanner.skip()
        while (yield from scanner.literal(THINK)):  # the model may repeat the template's
            self.is_reasoning = True
            yield from scanner.skip()
        if self.is_reasoning:
            scanner.mark(Kind.MARKUP)
        marker = tools.convention.marker if tools else END_THINK
        while not (yield from scanner.literal(END_THINK)):
            if not self.is_reasoning:
                scanner.at = 0
                return False
            if tools and (yield from self._read_calls(tools, marker)):
                return True
            if not (yield from scanner.peek()):
                break
            scanner.advance(until=END_THINK[0] + marker[0])
            scanner.mark(Kind.REASONING)
            yield from scanner.skip()
        self.is_reasoning = False
        yield from scanner.skip("\n", spaces=not self._turn.bound)
        scanner.mark(Kind.MARKUP)
        return False

    def _read_calls(self, tools: ToolUse, marker: str) -> Reading[bool]:
        """Moves past a marker and its calls, or not at all."""
        scanner, convention, start = self._scanner, tools.convention, self._scanner.at
        if not (yield from scanner.literal(marker)):
            return False
        yield from scanner.skip(convention.before)
        if not (yield from self._read_call(tools)):
            scanner.at = start
            return False
        while True:
            yield from scanner.skip((convention.separator or "") + convention.after)
            scanner.mark(Kind.MARKUP)
            start = scanner.at
            if (yield from scanner.peek()) != "{" or not (yield from self._read_call(tools)):
                break
        if scanner.at > start:  # another call began, and was bad
            scanner.at = start
            return True
        if (yield from scanner.literal(convention.closing)):
            yield from scanner.skip()
            scanner.mark(Kind.MARKUP)
        return True

    def _read_call(self, tools: ToolUse) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.at
        if (yield from scanner.peek()) != "{":
            return bool(tools.convention.inner_markers) and (yield from self._read_bare_call(tools))
        envelope, may_be_head = JsonPrefix(), True
        while character := (yield from scanner.peek()):
            if may_be_head and character == "{" and envelope.expects_value:
                may_be_head = False
                if (head := _HEAD.fullmatch(scanner.text(start))) and head[1] in tools.functions:
                    return (yield from self._read_arguments(tools, head[1], envelope))
            if not envelope.read(character):
                self._in_bad_list |= any(name in scanner.text(start) for name in tools.functions)
                break
            scanner.at += 1
            if envelope.depth == 0:
                name, arguments = _whole_call(scanner.text(start))
                if arguments is None or not isinstance(name, str) or name not in tools.functions:
                    break
                self._end_call(tools, name, arguments)
                return True
        return False

    def _read_bare_call(self, tools: ToolUse) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.at
        while _IN_BARE_NAME.match((yield from scanner.peek())):
            if scanner.at - start == _LONGEST_BARE_NAME:
                return False
            scanner.at += 1
        head = _BARE_NAME.fullmatch(scanner.text(start))
        if head is None or head[1] not in tools.functions or (yield from scanner.peek()) != "{":
            return False
        return (yield from self._read_arguments(tools, head[1], JsonPrefix()))

    def _read_arguments(self, tools: ToolUse, name: str, value: JsonPrefix) -> Reading[bool]:
        """Reads the object at the cursor, and the rest of `value`, if it lies within that."""
        scanner, start, outer_depth = self._scanner, self._scanner.at, value.depth
        streams = self._partial_calls and self._wants_call(tools) and scanner.is_ahead
        if streams:
            scanner.mark(Kind.MARKUP)
            scanner.announce(Kind.CALL, ToolCall(new_call_id(), name, ""))
        end = None
        while end is None or value.depth:
            character = yield from scanner.peek()
            if not character and self._was_cut:
                break
            if not character or not value.read(character):
                self._in_bad_list = True
                return False
            scanner.at += 1
            if end is None and streams:
                scanner.mark(Kind.ARGUMENTS)
            if end is None and value.depth == outer_depth:
                end = scanner.at
        self._end_call(tools, name, None if streams else scanner.text(start, end))
        return True

    def _end_call(self, tools: ToolUse, name: str, arguments: str | None) -> None:
        """`arguments` is None if they have been given."""
        scanner = self._scanner
        if self._wants_call(tools) and scanner.at > len(self._turn.begun):
            if arguments is not None:
                scanner.announce(Kind.CALL, ToolCall(new_call_id(), name, arguments))
            scanner.mark(Kind.MARKUP)
            scanner.announce(Kind.CALL_END)
            self._has_called = True
        scanner.mark(Kind.MARKUP)

    def _wants_call(self, tools: ToolUse) -> bool:
        return tools.several or not self._has_called


def _whole_call(text: str) -> tuple[Any, str | None]:
    """The name and arguments of a call whose keys come in another order, or that has none."""
    call = json_object(text) or {}
    arguments = call.get("arguments", call.get("parameters"))
    if arguments in (None, "") and call.keys() <= _CALL_KEYS:  # any other key may hold them
        arguments = {}
    if isinstance(arguments, dict):
        return call.get("name"), json.dumps(arguments, ensure_ascii=False)
    is_sound = isinstance(arguments, str) and json_object(arguments) is not None
    return call.get("name"), arguments if is_sound else None
