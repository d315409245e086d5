"""`trtstack eval`."""

import dataclasses
import json

import click

from trtstack.cli.tables import aligned, evaluation_rows
from trtstack.support.progress import show_progress


@click.command("eval")
@click.argument("engine_dir", metavar="ENGINE")
@click.option(
    "--text",
    type=click.Path(),
    metavar="FILE",
    help="A file or folder of text, JSON Lines, CSV or chats.  [default: samples from the model]",
)
@click.option(
    "--reference",
    metavar="MODEL",
    help="The unquantized model or its engine.  [default: what ENGINE was built from]",
)
@click.option(
    "--windows", type=click.IntRange(1), metavar="N", help="Samples to score.  [default: 6]"
)
@click.option(
    "--length", type=click.IntRange(1), metavar="N", help="Tokens in each.  [default: 512]"
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    engine_dir: str,
    text: str | None,
    reference: str | None,
    windows: int | None,
    length: int | None,
    as_json: bool,
) -> None:
    """Measure how far an engine is from the unquantized model.

    The second half of each sample is scored. Text that the engine was calibrated on is skipped.
    """
    from trtstack.quality.evaluation import WINDOWS, evaluate  # slow to import

    if "" in (text, reference):
        raise click.UsageError(f"{'--text' if text == '' else '--reference'} is empty")
    with show_progress() as report:
        found = evaluate(
            engine_dir, text, reference, windows=windows or WINDOWS, length=length, progress=report
        )
    result = dataclasses.asdict(found)
    click.echo(
        json.dumps(result, indent=2) if as_json else "\n".join(aligned(evaluation_rows(result)))
    )
