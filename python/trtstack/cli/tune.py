"""`trtstack tune`."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import click

from trtstack.cli.options import count, json_option
from trtstack.cli.tables import aligned
from trtstack.engine import Engine
from trtstack.support.progress import show_progress
from trtstack.tuning.child import Child
from trtstack.tuning.search import Search
from trtstack_machine.cache import open_cache_folder


@click.command("tune")
@click.argument("engine_dir", metavar="ENGINE")
@count("--rows", "Tune only steps of about this many tokens. Repeatable.", multiple=True)
@count("--max-batch-size", "As you will serve it.  [default: fitted to memory]")
@count("--max-num-tokens", "As you will serve it.  [default: fitted to memory]")
@count("--max-seq-len", "As you will serve it.  [default: the engine's]")
@count(
    "--timeout",
    "A candidate has hung once it is this many seconds late.",
    most=86_400,
    default=20,
    show_default=True,
)
@json_option
def command(
    engine_dir: str, rows: tuple[int, ...], timeout: int, as_json: bool, **limits: int | None
) -> None:
    """Find the fastest kernels for a cuda engine on this GPU.

    Each candidate runs in a child process, and is dropped if it fails, hangs or changes a bit of
    the results. The fastest are kept in your cache, and engines use them from their next start.
    The GPU should be idle.
    """
    engine = Engine.open(engine_dir)
    if engine.target != "cuda":
        raise ValueError(
            f"{engine.path} is a {engine.target} engine, which has no kernels to choose among: "
            "only one built with `--target cuda` does"
        )
    if engine.task != "generate":
        raise ValueError(f"only an engine that generates can be tuned, and {engine.path} does not")
    try:
        folder = open_cache_folder("tuning")
    except OSError as error:
        raise OSError(
            f"the results cannot be kept ({error}): choose another folder with TRTSTACK_CACHE"
        ) from None
    start = time.monotonic()
    with contextlib.closing(Child("Trials", str(engine.path), limits)) as trials:
        card, record = trials.call("card"), folder / trials.call("record_name")
        trials.call("write_record", trials.call("read_record"))  # so as to fail first
        search = Search(trials, timeout, rows)
        with show_progress() as progress:
            search.run(progress)
        trials.call("write_record", search.merged_into(trials.call("read_record")))
    if as_json:
        click.echo(json.dumps(_as_json(search, card, record), indent=2))
        return
    if not search.sites:
        click.echo(f"No kernel of these steps has a candidate on {card}, so the defaults stay")
        return
    for line in _lines(search):
        click.echo(line)
    click.echo(
        f"A candidate is faster at {len(search.choices)} of {len(search.sites)} sites on {card}. "
        f"That took {time.monotonic() - start:.0f} s, and is kept in {record}"
    )


def _lines(search: Search) -> Iterator[str]:
    rows = [(s, c, f"{search.sites[s].gain:.1%} of its step") for s, c in search.choices.items()]
    if rows:
        yield from aligned([("Site", "Candidate", "Saves"), *rows])
    yield from (f"Dropped {name}: {fault}" for name, fault in search.dropped.items())


def _as_json(search: Search, card: str, record: Path) -> dict[str, object]:
    sites = [
        {
            "site": name,
            "step": str(site.step),
            "default_seconds": site.default,
            "candidate_seconds": site.candidates,
            "chosen": search.choices.get(name),
            "gain": site.gain if name in search.choices else 0,
        }
        for name, site in search.sites.items()
    ]
    return {"card": card, "record": str(record), "sites": sites, "dropped": search.dropped}
