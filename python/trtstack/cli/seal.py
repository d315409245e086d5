"""`trtstack seal`."""

import click

from trtstack.conversation.template import check_template
from trtstack.engine import Engine
from trtstack.engine.hashes import seal
from trtstack.text.tokenizer import Tokenizer


@click.command("seal")
@click.argument("engine_dir", metavar="ENGINE")
def command(engine_dir: str) -> None:
    """Record your edits to an engine's chat template, tokenizer or config.json.

    Until then they cannot be told from damage, so the engine is refused.
    """
    names = seal(engine_dir, _check_text)
    click.echo(f"Recorded your changes to {', '.join(names)}" if names else "Nothing has changed")


def _check_text(engine: Engine) -> None:
    """What cannot be loaded is damage, or a slip."""
    if "tokenizer.json" not in engine.files:
        return
    for name, template in Tokenizer(engine).chat_templates.items():
        try:
            if "{" in template:  # a build takes a constant one too
                check_template(template)
        except ValueError as error:
            raise ValueError(
                f"the {name} chat template of {engine.path} is broken: {error}"
            ) from None
