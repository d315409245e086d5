"""`trtstack bench`."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import click

from trtstack.bench import report
from trtstack.bench.benchmark import Benchmark, describe_machine
from trtstack.bench.client import Client
from trtstack.bench.engine_client import EngineClient
from trtstack.bench.profile.report import profile_tables, take_profile
from trtstack.bench.summary import Summary
from trtstack.bench.sweep import capacity_of
from trtstack.cli.bench_options import bench_options, read_benchmark
from trtstack.cli.options import json_option, option
from trtstack.cli.runtime_options import RuntimeOptions, model_options, runtime_options
from trtstack.cli.tables import aligned
from trtstack.engine import Engine, is_engine
from trtstack.executor import Profiler
from trtstack.llm import LLM
from trtstack.support.extras import require_extra
from trtstack.support.progress import show_progress
from trtstack_machine.safe_writes import check_apart, check_writable, is_same_file, replacing

_OUTPUT_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
_PLOT_SUFFIXES = (".svg", ".png", ".pdf")
_FOR_A_SERVER = ("model", "api_key", "server_pid")
_URL_SCHEMES = ("http://", "https://")


@click.command()
@click.argument("subject", metavar="ENGINE_OR_URL")
@bench_options
@click.option(
    "--ignore-eos/--no-ignore-eos",
    default=True,
    help="Run each request to its full length.  [default: ignore]",
)
@option("--model", "For a URL: the model's name.  [default: the first listed]", metavar="NAME")
@option("--api-key", "For a URL.  [default: $TRTSTACK_API_KEY]", metavar="KEY")
@option("--server-pid", "For a URL: the process whose peak memory to report.", type=int)
@option("--plot", "Draw a sweep's curve in this .svg, .png or .pdf file.", type=_OUTPUT_FILE)
@option(
    "--profile",
    "Time each operation of an engine, and write a trace for Perfetto here.",
    type=_OUTPUT_FILE,
    metavar="TRACE.json",
)
@option("--output", "Also write the JSON here.", "-o", "--report_json", type=_OUTPUT_FILE)
@json_option
@model_options
@runtime_options
def command(
    subject: str, plot: Path | None, output: Path | None, as_json: bool, **given: Any
) -> None:
    """Measure an engine, a model or any OpenAI-compatible server.

    Each faces the same load. It exits with 1 if a request failed, except in a sweep.
    """
    if is_engine(subject) and "tokenizer.json" not in Engine.open(subject).files:
        given["token_ids"] = True
    outputs = [path for path in (output, plot, given["profile"]) if path is not None]
    _check_outputs(outputs, _inputs(subject, given))
    benchmark = read_benchmark(given)
    if plot is not None:
        _check_plot(benchmark, plot)
    if given["profile"] is not None and (subject.startswith(_URL_SCHEMES) or benchmark.sweep):
        raise click.UsageError("--profile needs an engine under one load: no URL, and no --sweep")
    machine = describe_machine()
    points, measured = asyncio.run(_measure(subject, benchmark, given, outputs))

    result = {**measured, "settings": _settings(given), "machine": machine}
    result["results"] = list(map(dataclasses.asdict, points))
    if benchmark.sweep:
        result["capacity"] = (best := capacity_of(points)) and dataclasses.asdict(best.load)
    text = json.dumps(result, indent=2, default=str)
    click.echo(text if as_json else _as_text(points, benchmark.sweep, measured))
    if output is not None:
        with _writing(output, given) as draft:
            draft.write_text(text + "\n")
    if plot is not None:
        from trtstack.bench.plot import draw_curve

        with _writing(plot, given) as draft:
            draw_curve(points, benchmark.slo, draft)
    if not benchmark.sweep and points[0].errors:
        raise click.ClickException(f"{sum(points[0].errors.values())} requests failed")


def _inputs(subject: str, given: dict[str, Any]) -> list[Path]:
    runtime = given["runtime"]
    named = (subject, given["trace"], runtime.draft_engine, runtime.disk_cache)
    return [file for path in named if path for file in _files_of(Path(path).expanduser())]


def _files_of(path: Path) -> list[Path]:
    """An engine's folder may also hold the results of measuring it."""
    if not is_engine(path):
        return [path]
    return [path / name for name in ("config.json", *Engine.open(path).config["files"])]


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    for index, path in enumerate(outputs):
        check_writable(path)
        check_apart(path, inputs)
        if any(is_same_file(path, other) for other in outputs[:index]):
            raise click.UsageError(f"two options name {path}: one would overwrite the other")


def _check_plot(benchmark: Benchmark, plot: Path) -> None:
    if not benchmark.sweep or plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.UsageError("--plot needs --sweep, and a name in .svg, .png or .pdf")
    require_extra("bench", "--plot", "matplotlib")


def _writing(path: Path, given: dict[str, Any]) -> contextlib.AbstractContextManager[Path]:
    """A result describes the trace's requests, and its errors may quote them."""
    return replacing(path, sources=filter(None, [given["trace"]]))


def _report_unless_exiting(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """SIGTERM raises SystemExit in whichever task is running, and that is no fault of the task."""
    if not isinstance(context.get("exception"), SystemExit):
        loop.default_exception_handler(context)


async def _measure(
    subject: str, benchmark: Benchmark, given: dict[str, Any], outputs: list[Path]
) -> tuple[list[Summary], dict[str, Any]]:
    asyncio.get_running_loop().set_exception_handler(_report_unless_exiting)
    profiler = Profiler() if given["profile"] is not None else None
    async with _open(subject, given, profiler) as client:
        if "engine" in (described := client.describe()):  # a model's is known only now
            _check_outputs(outputs, _files_of(Path(described["engine"])))
        with show_progress() as progress:
            points = await benchmark.measure(client, progress, lambda: profiler and profiler.take())
        measured: dict[str, Any] = {"subject": described}
        if profiler is None:
            return points, measured | {"peak_memory": client.peak_memory()}
        engine = Engine.open(measured["subject"]["engine"])
    # No peak memory: it would count the buffer that measured the bandwidth.
    with _writing(given["profile"], given) as draft:
        profile = {"trace": str(given["profile"]), **take_profile(profiler, engine, draft)}
    return points, measured | {"peak_memory": {}, "profile": profile}


@contextlib.asynccontextmanager
async def _open(
    subject: str, given: dict[str, Any], profiler: Profiler | None
) -> AsyncIterator[Client]:
    runtime, model_keywords = given["runtime"], given["model_keywords"]
    if not subject.startswith(_URL_SCHEMES):
        if any(given[name] is not None for name in _FOR_A_SERVER):
            raise click.UsageError("--model, --api-key and --server-pid are for a URL")
        with LLM(subject, **model_keywords, **runtime.llm_keywords(), profiler=profiler) as llm:
            yield EngineClient(llm, given["ignore_eos"])
        return

    from_environment = RuntimeOptions(kv_store=os.environ.get("TRTSTACK_KV_STORE") or None)
    if runtime != from_environment or any(model_keywords.values()):
        raise click.UsageError("an engine's options cannot change a server that is running")
    require_extra("bench", "measuring a server", "aiohttp")
    from trtstack.bench.server_client import connect

    key = given["api_key"] or os.environ.get("TRTSTACK_API_KEY")
    ignore_eos = given["ignore_eos"]
    async with connect(subject, given["model"], key, given["server_pid"], ignore_eos) as client:
        yield client


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    """Every option that has a value, less the secrets."""
    values = given | given["model_keywords"] | dataclasses.asdict(given["runtime"])
    values["kv_store"] = values["kv_store"] and values["kv_store"].rpartition("@")[2]
    if given["trace"] is not None:
        values["trace_sha256"] = hashlib.sha256(given["trace"].read_bytes()).hexdigest()
    return {
        name: value
        for name, value in values.items()
        if value is not None and name not in ("api_key", "runtime", "model_keywords")
    }


def _as_text(points: list[Summary], is_sweep: bool, measured: dict[str, Any]) -> str:
    peak_memory = measured["peak_memory"]
    best = capacity_of(points) if is_sweep else points[0]
    memory = [(f"Peak {kind}", f"{size / 1e6:,.0f} MB") for kind, size in peak_memory.items()]
    tables = [report.curve_rows(points)] if is_sweep else []
    if best is None:
        tables.append([("No load met the SLO.", ""), *memory])
    else:
        tables += [[*report.totals_rows(best), *memory], report.latency_rows(best)]
    if "profile" in measured:
        tables += profile_tables(measured["profile"])
    return "\n\n".join("\n".join(aligned(table)) for table in tables)
