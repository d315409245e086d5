"""Separates a model's reasoning from its answer."""

OPEN, CLOSE = "<think>", "</think>"


def is_opened_by(prompt: str) -> bool:
    """Some templates write the opening tag themselves."""
    return prompt.rstrip().endswith(OPEN)


class ReasoningParser:
    """Reasoning counts only at the start of the output. White space beside the tags is dropped.

    The result does not depend on how the text is cut into pieces.
    """

    def __init__(self, *, opened: bool) -> None:
        self._read = self._reasoning if opened else self._start
        self._held = ""
        self._has_reasoned = False

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Returns what can be shown of the reasoning, and of the answer."""
        text, self._held = self._held + text, ""
        return self._read(text, last)

    def _start(self, text: str, last: bool) -> tuple[str, str]:
        begun = text.lstrip()
        if begun.startswith(OPEN):
            self._read = self._reasoning
            return self._read(begun.removeprefix(OPEN), last)
        if OPEN.startswith(begun) and not last:
            self._held = text
            return "", ""
        self._read = self._answer
        return "", text

    def _reasoning(self, text: str, last: bool) -> tuple[str, str]:
        if not self._has_reasoned:
            text = text.lstrip()
        reasoning, closed, rest = text.partition(CLOSE)
        if closed:
            self._read = self._gap
            return reasoning.rstrip(), self._gap(rest, last)[1]
        tag = text.rfind("<")
        may_close = tag >= 0 and CLOSE.startswith(text[tag:]) and not last
        shown = (text[:tag] if may_close else text).rstrip()
        self._held = text[len(shown) :]
        self._has_reasoned |= bool(shown)
        return shown, ""

    def _gap(self, text: str, last: bool) -> tuple[str, str]:
        if text := text.lstrip():
            self._read = self._answer
        return "", text

    def _answer(self, text: str, last: bool) -> tuple[str, str]:
        return "", text
