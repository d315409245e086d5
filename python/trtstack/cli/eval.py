"""`trtstack eval`."""

import dataclasses
import json
from typing import Any

import click

from trtstack.cli.options import count, json_option, option
from trtstack.cli.tables import aligned, evaluation_rows
from trtstack.support.progress import show_progress


@click.command("eval")
@click.argument("engine_dir", metavar="ENGINE")
@option(
    "--text",
    "A file or folder of text, JSON Lines, CSV or chats.  [default: samples from the model]",
    metavar="FILE",
)
@option(
    "--reference",
    "The unquantized model or its engine.  [default: what ENGINE was built from]",
    metavar="MODEL",
)
@count("--windows", "Samples to score.  [default: 6]")
@count("--length", "Tokens in each.  [default: 512]")
@json_option
def command(engine_dir: str, as_json: bool, **options: Any) -> None:
    """Measure how far an engine is from the unquantized model.

    The second half of each sample is scored. Text that the engine was calibrated on is skipped.
    """
    from trtstack.quality import evaluate  # slow to import

    given = {name: value for name, value in options.items() if value is not None}
    if empty := [name for name in ("text", "reference") if given.get(name) == ""]:
        raise click.UsageError(f"--{empty[0]} is empty")
    with show_progress() as report:
        result = dataclasses.asdict(evaluate(engine_dir, **given, progress=report))
    click.echo(
        json.dumps(result, indent=2) if as_json else "\n".join(aligned(evaluation_rows(result)))
    )
