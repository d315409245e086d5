"""`--config FILE`: a command's flags, by name, in YAML or JSON."""

from collections.abc import Callable
from typing import Any

import click

from trtstack.cli.options import option

OPERAND_KEYS = ("model", "models")


def config_option(command: Callable[..., Any]) -> Callable[..., Any]:
    """Only for `--help`: foreign_flags.py has replaced the flag before click reads the line."""
    text = "A YAML or JSON file of these flags, and of `model`. The command line wins."
    decorated: Callable[..., Any] = option("--config", text, metavar="FILE", expose_value=False)(
        command
    )
    return decorated


def words_for(known: click.Option, name: str, value: object) -> list[str]:
    """The command line that an entry stands for. `name` is a spelling of `known`."""
    flags = (*known.opts, *known.secondary_opts)
    flag = next(each for each in flags if each.removeprefix("--").replace("-", "_") == name)
    if known.is_flag:
        if not isinstance(value, bool):
            raise click.UsageError(f"{name} in --config must be true or false")
        opposite = known.secondary_opts if flag in known.opts else known.opts
        return [flag] if value else opposite[:1]
    return [f"{flag}={text}" for text in texts_of(name, value, several=known.multiple)]


def texts_of(name: str, value: object, *, several: bool) -> list[str]:
    values = value if several and isinstance(value, list) else [value]
    if not values or not all(type(each) in (str, int, float) for each in values):
        kind = "text or a number, or a list of them" if several else "text or a number"
        raise click.UsageError(f"{name} in --config must be {kind}")  # it may be a secret
    return [str(each) for each in values]
