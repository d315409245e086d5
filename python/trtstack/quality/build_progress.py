"""A build that tells the user how it is going. Importing this imports the builder."""

import time
from pathlib import Path

import click

from trtstack.engine import Engine
from trtstack.quality import QualityOptions, build_engine
from trtstack.support.progress import show_progress
from trtstack_builder import BuildOptions


def build_with_progress(
    model: str | Path,
    output_dir: str | Path,
    options: BuildOptions,
    quality: QualityOptions | None = None,
) -> Path:
    """Builds an engine, with its progress and notices on stderr."""
    ranks = f", {options.tp_size} ranks" if options.tp_size > 1 else ""
    click.echo(f"Building {model} ({options.target}, {options.qformat}{ranks})", err=True)
    start = time.monotonic()
    with show_progress() as report:
        result = build_engine(model, output_dir, options, quality, report)
    for notice in result.notices:
        click.echo(f"note: {notice}", err=True)
    megabytes = sum(Engine.open(result.path).rank_bytes) / 1e6
    click.echo(f"Built {megabytes:,.1f} MB in {time.monotonic() - start:.1f} s", err=True)
    return result.path
