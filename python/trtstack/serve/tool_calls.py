"""Finds tool calls in an answer as it is generated."""

import contextlib
import json
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from trtstack.serve.tool_conventions import Convention

T = TypeVar("T")
# A parser's step. It is sent one character at a time, and "" for ever once the text has ended.
_Reading: TypeAlias = Generator[None, str, T]

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*'
)
# Mistral's newer form: the name, then the bare arguments.
_BARE_NAME = re.compile(r"([\w.:/-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
_LONGEST_BARE_NAME = 256


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None  # only in a call's first delta
    arguments: str


class ToolCallParser:
    """Reads character by character, so the result cannot depend on how the text is cut.

    A call's arguments are passed on as they come, once its name is known to be a tool's. What
    turns out not to be a call is given back as content. White space around calls is dropped.
    """

    def __init__(self, convention: Convention, names: Collection[str]) -> None:
        self.count = 0  # calls begun
        self._convention = convention
        self._names = names
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []
        self._arguments: list[str] = []  # of the latest call, not yet in a delta
        self._held: list[str] = []  # read, and neither content nor part of a call yet
        self._next = ""  # the character in view
        self._steps = self._answer()
        next(self._steps)

    def push(self, text: str, *, last: bool = False) -> tuple[str, list[CallDelta]]:
        """Returns the content and the parts of calls that can now be shown."""
        for character in text:
            self._steps.send(character)
        if last:
            with contextlib.suppress(StopIteration):
                while True:
                    self._steps.send("")
        self._flush_arguments()
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, deltas

    def _answer(self) -> _Reading[None]:
        self._next = yield
        yield from self._skip("")
        if self._convention.bare and self._next == "{":
            yield from self._calls()
        while self._next:
            yield from self._skip("")
            length = len(self._held)
            if (yield from self._literal(self._convention.marker)):
                yield from self._calls()
                continue
            if len(self._held) == length:
                yield from self._take()
            self._release()
        self._release()

    def _calls(self) -> _Reading[None]:
        """Reads what follows a marker. If that is no call, it all becomes content."""
        convention, count = self._convention, self.count
        yield from self._skip(convention.before)
        while (yield from self._call()):
            self._held.clear()
            yield from self._skip((convention.separator or "") + convention.after)
            self._held.clear()
            if self._next != "{":
                break
        else:
            self._release()
        if self.count > count and (yield from self._literal(convention.closing)):
            yield from self._skip("")
            self._held.clear()

    def _call(self) -> _Reading[bool]:
        start = len(self._held)
        if self._next != "{":
            return bool(self._convention.inner_markers) and (yield from self._bare_call())
        nesting = _Nesting()
        may_be_head = True
        while self._next:
            if may_be_head and self._next == "{" and nesting.depth == 1 and not nesting.in_string:
                may_be_head = False
                if (yield from self._stream_call(_HEAD, start)):
                    while self._next and nesting.read(self._next):
                        yield from self._take()
                    yield from self._take()
                    return True
            is_open = nesting.read(self._next)
            yield from self._take()
            if not is_open:
                return self._whole_call("".join(self._held[start:]))
        return False

    def _bare_call(self) -> _Reading[bool]:
        start = len(self._held)
        while self._next not in ("", "{") and len(self._held) - start < _LONGEST_BARE_NAME:
            yield from self._take()
        return self._next == "{" and (yield from self._stream_call(_BARE_NAME, start))

    def _stream_call(self, head: re.Pattern[str], start: int) -> _Reading[bool]:
        """If what is held from `start` on names a tool, the object in view is its arguments."""
        found = head.fullmatch("".join(self._held[start:]))
        if found is None or found[1] not in self._names:
            return False
        self._begin(found[1], "")
        nesting, is_open = _Nesting(), True
        while self._next and is_open:
            is_open = nesting.read(self._next)
            self._arguments.append(self._next)
            self._next = yield
        return True

    def _whole_call(self, text: str) -> bool:
        """For a call whose keys come in another order, or that has no arguments."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not (
            isinstance(name, str) and name in self._names and isinstance(arguments, dict | str)
        ):
            return False
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        self._begin(name, arguments)
        return True

    def _begin(self, name: str, arguments: str) -> None:
        self._flush_arguments()
        self._deltas.append(CallDelta(self.count, name, arguments))
        self.count += 1

    def _flush_arguments(self) -> None:
        if self._arguments:
            if not self._deltas:
                self._deltas.append(CallDelta(self.count - 1, None, ""))
            self._deltas[-1].arguments += "".join(self._arguments)
            self._arguments.clear()

    def _literal(self, text: str) -> _Reading[bool]:
        for character in text:
            if self._next != character:
                return False
            yield from self._take()
        return True

    def _skip(self, punctuation: str) -> _Reading[None]:
        while self._next and (self._next.isspace() or self._next in punctuation):
            yield from self._take()

    def _take(self) -> _Reading[None]:
        self._held.append(self._next)
        self._next = yield

    def _release(self) -> None:
        self._content += self._held
        self._held.clear()


class _Nesting:
    """Follows a JSON value just far enough to see where it ends."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._escaped = False

    def read(self, character: str) -> bool:
        """Returns whether the value is still open."""
        if self._escaped:
            self._escaped = False
        elif self.in_string and character == "\\":
            self._escaped = True
        elif character == '"':
            self.in_string = not self.in_string
        elif not self.in_string:
            self.depth += (character in "{[") - (character in "}]")
        return self.depth > 0
