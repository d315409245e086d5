"""Asks a GPU back end's library whether it suits this machine, in the words that it would fail in.

cpp/backends/cuda/diagnosis.cpp answers.
"""

import ctypes
from pathlib import Path

from trtstack_machine.gpu import Probe


class LoadError(Exception):
    """Has the fix."""


def ask(library: Path, question: str, *arguments: int) -> str | None:
    try:
        function = ctypes.CDLL(str(library.absolute()))[f"trtstack_{question}"]
    except (OSError, AttributeError) as error:
        raise LoadError(f"{library.name} does not load ({error}): reinstall trtstack") from None
    function.restype = ctypes.c_char_p
    answer: bytes | None = function(*arguments)
    return None if answer is None else answer.decode()


def describe(library: Path | None, question: str) -> str | None:
    """None if there is no library, or it does not load."""
    try:
        return ask(library, question) if library else None
    except LoadError:
        return None


def problems(library: Path, probe: Probe) -> list[str]:
    """With the driver, and with the first card that is new enough."""
    card = probe.usable_gpu
    facts = {"driver_mismatch": probe.driver_version, "card_mismatch": card and card.sm}
    try:
        answers = [ask(library, question, fact) for question, fact in facts.items() if fact]
    except LoadError as error:
        return [str(error)]
    return [answer for answer in answers if answer]
