"""`trtstack seal`."""

import click

from trtstack.engine_hashes import seal


@click.command("seal")
@click.argument("engine_dir", metavar="ENGINE")
def command(engine_dir: str) -> None:
    """Make your edits to an engine's template, tokenizer or config.json part of it.

    Until then they cannot be told from damage, so the engine is refused.
    """
    names = seal(engine_dir)
    click.echo(f"Recorded your changes to {', '.join(names)}" if names else "Nothing has changed")
