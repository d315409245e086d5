"""The options that say what `trtstack bench` sends, and when."""

import functools
import math
import re
import secrets
from typing import Any

import click

from trtstack.bench.benchmark import Benchmark
from trtstack.bench.load import Load
from trtstack.bench.summary import Slo
from trtstack.bench.trace import Trace
from trtstack.bench.workload import Lengths, Synthetic
from trtstack.cli.options import INPUT_FILE, count, option, with_options
from trtstack.support.progress import show_notice

_MOST = 1 << 24
_count = functools.partial(count, most=_MOST)
_DEFAULT_LENGTHS = Lengths(128, 128)
_SYNTHETIC = ("input_len", "output_len", "prefix_len", "turns")


def _lengths(_context: click.Context, _option: click.Parameter, text: str | None) -> Lengths | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d+)(?:[-:](\d+))?", text)
    if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]) <= _MOST:
        raise click.BadParameter(f"{text!r} is not a length such as 128, or a range such as 64-512")
    return Lengths(int(found[1]), int(found[2] or found[1]))


def _positive(flag: str, text: str, metavar: str, most: float = math.inf) -> Any:
    def check(_context: click.Context, _option: click.Parameter, value: float | None) -> Any:
        if value is not None and not (0 < value <= most and math.isfinite(value)):
            raise click.BadParameter(f"it must be above 0{'' if most > 1 else ', and at most 1'}")
        return value

    return option(flag, text, type=float, metavar=metavar, callback=check)


def _new_seed() -> int:
    """A repeated run would find its prompts in a server's prefix cache, or in a KV tier."""
    return secrets.randbelow(_MOST)


_OPTIONS = [
    option("--input-len", "Prompt tokens.  [default: 128]", metavar="N[-M]", callback=_lengths),
    option("--output-len", "Output tokens.  [default: 128]", metavar="N[-M]", callback=_lengths),
    _count("--prefix-len", "Add a shared prefix of this many tokens to every prompt.", least=0),
    _count("--turns", "Make each request a chat of this many turns."),
    option(
        "--trace",
        "Replay the requests in this JSON Lines or CSV file.",
        "--dataset",
        type=INPUT_FILE,
    ),
    option("--token-ids", "Send synthetic prompts as token ids, not text.", is_flag=True),
    _count("--concurrency", "Requests at a time.  [default: 1, or a trace's own times]"),
    _positive("--rate", "Poisson arrivals, this many a second.", "X"),
    _count("--requests", "In each run.  [default: enough for the load]"),
    _count("--warmup", "Requests before measuring.  [default: 2]", least=0, default=2),
    _count("--repeats", "Runs at each load.  [default: 1]", default=1),
    _count("--seed", "Of the prompts.  [default: a new one]", least=0, default=_new_seed),
    _positive("--slo-ttft", "The SLO for time to first token.", "MS"),
    _positive("--slo-tpot", "The SLO for time per output token.", "MS"),
    _positive("--slo-latency", "The SLO for end-to-end latency.", "MS"),
    _positive("--slo-attainment", "The share that must meet it.  [default: 0.95]", "X", most=1),
    option("--sweep", "Find the highest load that meets the SLO.", is_flag=True),
]
bench_options = functools.partial(with_options, options=_OPTIONS)


def read_benchmark(given: dict[str, Any]) -> Benchmark:
    workload = _read_workload(given)
    slo = Slo(
        ttft_ms=given["slo_ttft"],
        tpot_ms=given["slo_tpot"],
        latency_ms=given["slo_latency"],
        attainment=given["slo_attainment"] or Slo.attainment,
    )
    if not slo.limits and (given["sweep"] or given["slo_attainment"]):
        raise click.UsageError("state an SLO with --slo-ttft, --slo-tpot or --slo-latency")
    load, requests = Load(given["concurrency"], given["rate"]), given["requests"]
    if load.concurrency and load.rate:
        raise click.UsageError("give --concurrency or --rate, not both")
    is_timed = isinstance(workload, Trace) and workload.is_timed
    if load == Load() and (given["sweep"] or not is_timed):
        load = Load(concurrency=1)
    if isinstance(workload, Trace) and (requests := requests or len(workload)) > len(workload):
        raise click.UsageError(f"--requests is {requests}, but the trace has {len(workload)}")
    if requests and requests < (load.concurrency or 0):
        raise click.UsageError(f"{requests} requests cannot run {load}")
    counts = {name: given[name] for name in ("sweep", "warmup", "repeats", "seed")}
    return Benchmark(workload=workload, load=load, slo=slo, requests=requests, **counts)


def _read_workload(given: dict[str, Any]) -> Synthetic | Trace:
    shape = {name: given[name] for name in _SYNTHETIC if given[name] is not None}
    if given["trace"] is not None:
        output_len = shape.pop("output_len", None)
        if shape:
            raise click.UsageError(f"a trace takes no --{next(iter(shape)).replace('_', '-')}")
        trace = Trace(given["trace"], given["token_ids"], output_len)
        if trace.unused_fields:
            show_notice(f"these fields are not replayed: {', '.join(trace.unused_fields)}")
        return trace
    if given["token_ids"] and shape.get("turns", 1) > 1:
        raise click.UsageError("--turns needs text: a tokenizer, and no --token-ids")
    defaults: dict[str, Any] = {"input_len": _DEFAULT_LENGTHS, "output_len": _DEFAULT_LENGTHS}
    return Synthetic(**(defaults | shape), token_ids=given["token_ids"])
