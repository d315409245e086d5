"""Shows progress on stderr: a bar on a terminal, and lines in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import click

Notice = Callable[[str], None]


def show_notice(text: str) -> None:
    click.echo(f"note: {text}", err=True)


def show_progress() -> AbstractContextManager[Callable[[str, int, int], None]]:
    return _progress_bar() if sys.stderr.isatty() else _progress_lines()


@contextmanager
def _progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task("")

    def report(stage: str, done: int, total: int) -> None:
        bar.update(task, description=stage, completed=done, total=total)
        bar.start()  # no sooner, since a download draws bars of its own

    try:
        yield report
    finally:
        bar.stop()


@contextmanager
def _progress_lines() -> Iterator[Callable[[str, int, int], None]]:
    """For a log: a line for each quarter of a stage."""
    reported: set[tuple[str, int]] = set()

    def report(stage: str, done: int, total: int) -> None:
        if done < total and (quarter := (stage, 4 * done // total)) not in reported:
            reported.add(quarter)
            click.echo(f"{stage}: {100 * done // total}%" if done else stage, err=True)

    yield report
