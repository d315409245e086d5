"""The plan that a build makes before it fetches any weight."""

from pathlib import Path

import click

from trtstack.planning.cards import Card, card_named, local_card
from trtstack.planning.changes import smallest_changes
from trtstack.planning.fit import Planner
from trtstack.support.progress import show_notice
from trtstack_builder import BuildError, BuildOptions
from trtstack_builder.checkpoint.source import locate


def card_for(gpu: str | None, target: str) -> Card | None:
    """The card that is named, or else this machine's, if a plan applies."""
    if gpu is not None and target != "cuda":
        raise BuildError(f"--gpu is for --target cuda, not {target}")
    return card_named(gpu) if gpu is not None else local_card() if target == "cuda" else None


def check_fit(model: str | Path, options: BuildOptions, gpu: str | None) -> None:
    """Only a card that is named must hold it: this machine may be building for another."""
    if (card := card_for(gpu, options.target)) is None:
        return
    with Planner(locate(model, options.revision)) as planner:
        if (fit := planner.fit(options, card)).fits:
            click.echo(f"Plan: it {fit.summary()}", err=True)
            return
        changes = smallest_changes(planner, options, fit)
    problem = ". ".join([f"{model} {fit.summary()}", *map(str, changes)])
    if gpu is not None:
        raise BuildError(problem)
    show_notice(f"{problem}. The build goes on, in case it is for another machine")
