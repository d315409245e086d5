"""The kinds of option that several commands have."""

import functools
from collections.abc import Callable, Reversible
from pathlib import Path
from typing import Any

import click

from trtstack.support.sizes import parse_size

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Size(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _Option(click.Option):
    def get_help_extra(self, ctx: click.Context) -> Any:
        """Leaves out the range of a count, whose upper end only guards against overflow."""
        extra = super().get_help_extra(ctx)
        if isinstance(self.type, click.IntRange):
            extra.pop("range", None)
        return extra


def option(flag: str, help_text: str, *aliases: str, **settings: Any) -> Callable[[Any], Any]:
    """An option that also takes TensorRT-LLM's spelling, with underscores."""
    name = flag.removeprefix("--").replace("-", "_")
    spellings = dict.fromkeys([flag, f"--{name}", *aliases])
    return click.option(*spellings, name, cls=_Option, help=help_text, **settings)


def count(
    flag: str, text: str, *aliases: str, least: int = 1, most: int = 2**31 - 1, **settings: Any
) -> Callable[[Any], Any]:
    return option(flag, text, *aliases, type=click.IntRange(least, most), metavar="N", **settings)


drain_timeout_option = count(
    "--drain-timeout",
    "Seconds that requests get to finish after SIGTERM.  [default: 30]",
    least=0,
    most=86400,
    default=30,
)
step_timeout_option = option(
    "--step-timeout",
    "Seconds after which a step counts as hung, and the health check fails.  [default: 300]",
    type=click.FloatRange(0, min_open=True),
    default=300,
    metavar="S",
    envvar="TRTSTACK_STEP_TIMEOUT",
)


def with_options(command: Callable[..., Any], options: Reversible[Any]) -> Callable[..., Any]:
    return functools.reduce(lambda decorated, add: add(decorated), reversed(options), command)
