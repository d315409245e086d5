"""Reads options that come under another library's names, by a table of rules.

Each is honoured under a name of ours, or has no effect and is listed in one notice, or is refused
with what to do instead. A value that turns an option off is always accepted.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, TypeAlias

Settings: TypeAlias = dict[str, Any]

_AS_WORDS = {"enable": True, "true": True, "disable": False, "false": False, "none": None}


@dataclass(frozen=True)
class Rule:
    """`read` gives our settings, or None for no effect. Its ValueError is the advice."""

    read: Callable[[Any], Settings | None]
    is_switch: bool = False  # as a flag, it takes no value
    ours: str | None = None  # the one setting that holds its value
    has_parts: bool = False  # what `read` gives is itself to be translated


Table: TypeAlias = Mapping[str, Rule]


def is_neutral(value: object, neutral: Iterable[object]) -> bool:
    """None and empty collections are. A command line's words count as what they spell."""
    if isinstance(value, str):
        value = _AS_WORDS.get(word := value.lower(), word)
        if word.removeprefix("-").replace(".", "", 1).isdecimal():
            value = float(word)
    if value is None or (isinstance(value, list | tuple | dict) and not value):
        return True
    return isinstance(value, str | Number) and value in tuple(neutral)


def same_as(ours: str, convert: Callable[[Any], Any] = lambda value: value) -> Rule:
    return Rule(lambda value: {ours: convert(value)}, ours=ours)


def switch_for(**ours: Any) -> Rule:
    return Rule(lambda value: {} if is_neutral(value, [False]) else ours, is_switch=True)


def no_effect(names: str, *, is_switch: bool = False) -> Table:
    rule = Rule(lambda value: {} if value is False else None, is_switch)
    return dict.fromkeys(names.split(), rule)


def refused(names: str, advice: str, *neutral: object, is_switch: bool = False) -> Table:
    """With no `neutral` values, 0, False and "disable" are."""

    def read(value: object) -> Settings:
        if is_neutral(value, neutral or [False]):
            return {}
        raise ValueError(advice)

    return dict.fromkeys(names.split(), Rule(read, is_switch))


@dataclass
class Translation:
    """A name that the table lacks is taken for one of ours. None stands for the default."""

    table: Table
    spell: Callable[[str, Any], str] = lambda name, _: name
    settings: Settings = field(default_factory=dict)
    without_effect: list[str] = field(default_factory=list)

    def read(self, given: Mapping[str, Any]) -> Settings:
        """Later options win. One ValueError names all that are refused."""
        if refusals := self._read(given, self.spell):
            raise ValueError("; ".join(refusals))
        return self.settings

    @property
    def notice(self) -> str | None:
        names = ", ".join(dict.fromkeys(self.without_effect))
        return f"accepted, with no effect here: {names}" if names else None

    def _read(self, given: Mapping[str, Any], spell: Callable[[str, Any], str]) -> list[str]:
        refusals = []
        for name, value in given.items():
            if (rule := self.table.get(name)) is None:
                self.settings |= {} if value is None else {name: value}
                continue
            try:
                found = {} if value is None else rule.read(value)
            except (ValueError, TypeError) as advice:
                refusals.append(f"{spell(name, value)} is not supported: {advice}")
                continue
            if found is None:
                self.without_effect.append(spell(name, value))
            elif rule.has_parts:
                refusals += self._read(found, lambda part, _: part)
            else:
                self.settings |= found
        return refusals
