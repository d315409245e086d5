"""A build that tells the user how it is going. Importing this imports the builder."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import click

from trtstack.engine import Engine
from trtstack.planning.before_build import check_fit
from trtstack.quality import QualityOptions, build_engine
from trtstack.support.progress import show_notice, show_progress
from trtstack_builder import BuildOptions
from trtstack_machine.gpu import resolve_target


def build_with_progress(model: str | Path, output_dir: str | Path, given: dict[str, Any]) -> Path:
    """`given` has `gpu`, and fields of `BuildOptions` and `QualityOptions`. Reports on stderr."""
    names = {field.name for field in dataclasses.fields(QualityOptions)}
    quality = QualityOptions(**{name: given[name] for name in given.keys() & names})
    gpu, target = given.get("gpu"), given["target"]
    target, reason = resolve_target("cuda" if gpu is not None and target == "auto" else target)
    own = {name: given[name] for name in given.keys() - names - {"target", "gpu"}}
    options = BuildOptions(target=target, **own)
    if reason is not None:
        click.echo(f"Target: {target} ({reason})", err=True)
    check_fit(model, options, gpu)
    ranks = f", {options.tp_size} ranks" if options.tp_size > 1 else ""
    click.echo(f"Building {model} ({options.target}, {options.qformat}{ranks})", err=True)
    start = time.monotonic()
    with show_progress() as report:
        result = build_engine(model, output_dir, options, quality, report)
    for notice in result.notices:
        show_notice(notice)
    megabytes = sum(Engine.open(result.path).rank_bytes) / 1e6
    click.echo(f"Built {megabytes:,.1f} MB in {time.monotonic() - start:.1f} s", err=True)
    return result.path
