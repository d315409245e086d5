"""`trtstack cache`."""

import json
import math
import time
from datetime import datetime
from typing import Any

import click

from trtstack.cli.options import Size, count, json_option, option
from trtstack.cli.tables import aligned
from trtstack.llm.cached_engines import CachedEngine, cache_bound, cached_engines, is_busy, prune
from trtstack.llm.engine_cache import builder_sha256
from trtstack.support.sizes import format_size
from trtstack_machine.cache import cache_folder

_DAY_S = 24 * 3600


@click.group("cache", invoke_without_command=True)
def command() -> None:
    """List and remove the engines that were built on first use."""
    if (context := click.get_current_context()).invoked_subcommand is None:
        click.echo(context.get_help())


@command.command("list")
@json_option
def list_engines(as_json: bool) -> None:
    """Show the cached engines, the most recently used first."""
    builder, bound = builder_sha256(), cache_bound()
    engines = [_fields(engine, builder) for engine in cached_engines()]
    total = sum(engine["bytes"] for engine in engines)
    if as_json:
        report = {"folder": str(cache_folder()), "bytes": total, "max_bytes": bound}
        click.echo(json.dumps(report | {"engines": engines}, indent=2))
        return
    names = ("name", "model", "target", "qformat", "last_used", "state")
    rows = [[*(engine[name] for name in names), format_size(engine["bytes"])] for engine in engines]
    if rows:
        heading = ["Name", "Model", "Target", "Format", "Last used", "State", "Size"]
        click.echo("\n".join(aligned([heading, *rows])))
    click.echo(f"{format_size(total)} of {format_size(bound)} in {cache_folder()}")


@command.command("prune")
@option("--max-size", "Keep this much.  [default: TRTSTACK_CACHE_SIZE, or 100GB]", type=Size())
@count("--unused-days", "Also remove the engines that were last used longer ago.", least=0)
@click.option("--all", "everything", is_flag=True, help="Remove every engine.")
@option("--dry-run", "Only say what would be removed.", is_flag=True)
def prune_engines(
    max_size: int | None, unused_days: int | None, everything: bool, dry_run: bool
) -> None:
    """Remove stale engines, and the least recently used ones beyond a size.

    An engine is stale if it is damaged, or another version of trtstack built it. One that is in use
    always stays.
    """
    builder = builder_sha256()
    oldest = -math.inf if unused_days is None else time.time() - unused_days * _DAY_S
    removed = prune(
        cache_bound() if max_size is None else max_size,
        lambda engine: everything or engine.builder != builder or engine.last_used < oldest,
        dry_run=dry_run,
    )
    for engine in removed:
        click.echo(f"{engine.path.name}  {format_size(engine.size)}")
    freed = format_size(sum(engine.size for engine in removed))
    click.echo(f"{'Would free' if dry_run else 'Freed'} {freed}")


def _fields(engine: CachedEngine, builder: str) -> dict[str, Any]:
    state = "ready" if engine.builder == builder else "stale"
    return {
        "name": engine.path.name,
        "model": engine.model,
        "target": engine.target,
        "qformat": engine.qformat,
        "last_used": datetime.fromtimestamp(engine.last_used)
        .astimezone()
        .isoformat("T", "seconds"),
        "state": "in use" if is_busy(engine.path) else state,
        "bytes": engine.size,
    }
