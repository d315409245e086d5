"""The `trtstack` command.

Each subcommand is a module of this package with a click `command`. A subcommand reports bad input
by raising ValueError, OSError or a click exception; the user sees its message on one line.
"""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import click

from trtstack import __version__

_SUBCOMMANDS = (
    *("plan", "build", "tune", "run", "serve", "triton", "dynamo"),
    *("eval", "bench", "inspect", "seal", "cache", "doctor"),
)


class _LazyGroup(click.Group):
    """Imports only the subcommand that is used, so that none pays for another's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command(cmd_name) if cmd_name in _SUBCOMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        from trtstack.cli.foreign_flags import rewrite

        name, words = rewrite(args[0], args[1:], _command)
        return super().resolve_command(ctx, [name, *words])


def _command(name: str) -> click.Command:
    command: click.Command = importlib.import_module(f"{__name__}.{name}").command
    return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="trtstack", message="%(prog)s %(version)s")
def cli() -> None:
    """Compile a language model into an engine, and run it.

    \b
    To start:
      trtstack build HuggingFaceTB/SmolLM2-135M-Instruct -o engine --qformat int8
      trtstack run engine "Why is the sky blue?"

    `trtstack COMMAND --help` lists a command's options.
    """


def main(args: Sequence[str] | None = None) -> NoReturn:
    try:
        with _unwinding_on(signal.SIGTERM, signal.SIGHUP):
            status = _invoke(list(sys.argv[1:] if args is None else args))
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except (KeyboardInterrupt, click.Abort):
        if sys.stderr.isatty():
            click.echo(err=True)  # ends the line that holds ^C
        status = 128 + signal.SIGINT
    except click.ClickException as error:
        report_error(error.format_message() + _where_to_look(error))
        status = error.exit_code
    except (ValueError, OSError, RuntimeError, MemoryError) as error:  # the last two: from C++
        report_error(str(error) or type(error).__name__)
        status = 1
    sys.exit(status)


def report_error(message: str) -> None:
    click.echo(f"error: {' '.join(message.splitlines())}", err=True)


@contextlib.contextmanager
def _unwinding_on(*signals: signal.Signals) -> Iterator[None]:
    """These end a command as Ctrl-C does, so that it removes its temporary files."""

    def unwind(number: int, _frame: object) -> None:
        if not isinstance(sys.exception(), SystemExit):  # a second one must not cut that short
            sys.exit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in signals:
            if signal.getsignal(number) is signal.SIG_DFL:  # nohup ignores SIGHUP
                stack.callback(signal.signal, number, signal.signal(number, unwind))
        yield


def _where_to_look(error: click.ClickException) -> str:
    """Our own messages say what to do. These of click's do not."""
    is_bare = isinstance(error, click.NoSuchOption | click.MissingParameter | click.BadOptionUsage)
    context = getattr(error, "ctx", None)
    if context is None or not (is_bare or context.parent is None):
        return ""
    return f" See `{context.command_path} --help`."


def _invoke(args: list[str]) -> int:
    try:
        with cli.make_context("trtstack", args or ["--help"]) as context:
            cli.invoke(context)
    except click.exceptions.Exit as early_exit:
        return early_exit.exit_code
    return 0
