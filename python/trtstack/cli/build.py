"""`trtstack build`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trtstack.gpu import resolve_target

if TYPE_CHECKING:
    from trtstack_builder import BuildOptions, BuildResult


def _option(flag: str, *aliases: str, **settings: Any) -> Callable[[Any], Any]:
    """An option that also takes TensorRT-LLM's spelling, with underscores."""
    name = flag.removeprefix("--").replace("-", "_")
    return click.option(*dict.fromkeys([*aliases, flag, f"--{name}"]), name, **settings)


def _choice(flag: str, choices: str, help_text: str) -> Callable[[Any], Any]:
    """BuildOptions checks the value. The first choice is the default."""
    default = choices.partition("|")[0]
    return _option(flag, default=default, metavar=f"[{choices}]", show_default=True, help=help_text)


def _limit(flag: str, help_text: str) -> Callable[[Any], Any]:
    return _option(flag, type=int, metavar="N", help=help_text)


@click.command("build")
@click.argument("model", required=False)
@_option("--output-dir", "-o", required=True, metavar="DIR", help="Where the engine goes.")
@_option("--model-dir", "--checkpoint_dir", metavar="DIR", help="Another way to give MODEL.")
@_option("--revision", metavar="NAME", help="A hub model's branch, tag or commit.")
@_choice("--target", "auto|cpu|cuda|tensorrt", "auto takes cuda where there is a usable GPU.")
@_choice("--dtype", "auto|float32|bfloat16|float16", "auto takes the checkpoint's type.")
@_choice("--qformat", "full_prec|fp8|int8|int4", "How the weights are quantized.")
@_choice("--kv-cache-dtype", "auto|fp8", "fp8 needs a GPU target.")
@_limit("--max-seq-len", "Prompt plus output.  [default: the model's limit]")
@_limit("--max-batch-size", "Requests in one step.  [default: cpu 64, GPU 2048]")
@_limit("--max-num-tokens", "Tokens in one step.  [default: cpu 512, GPU 8192]")
@_limit("--tokens-per-block", "Tokens in a block of the KV cache.  [default: 32]")
@_option("--random-weights", is_flag=True, help="Build from config.json alone, for timing.")
@_option("--gpu-arch", metavar="sm_NN", help="Have TensorRT-RTX build for this card, with no GPU.")
@_option("--keep-onnx", is_flag=True, help="Keep the graph that TensorRT compiled.")
@_option("--tp-size", type=int, default=1, hidden=True)
@_option("--calib-text", hidden=True)
def command(
    model: str | None,
    model_dir: str | None,
    output_dir: str,
    target: str,
    calib_text: str | None,
    **options: Any,
) -> None:
    """Compile a model into an engine directory.

    MODEL is a name on the Hugging Face Hub, or a folder with config.json and safetensors weights.
    """
    from trtstack_builder import BuildOptions  # slow to import, and `--help` does not need it

    source = model if model is not None else model_dir
    if source is None or None not in (model, model_dir):
        raise click.UsageError("give the model once: as MODEL, or with --model-dir")
    if not output_dir:
        raise click.UsageError("--output-dir is empty")
    if calib_text is not None:
        raise click.UsageError("--calib-text is not supported: no format uses calibration")
    resolved = resolve_target(target)
    build_options = BuildOptions(target=resolved.name, **options)
    if resolved.reason is not None:
        click.echo(f"Target: {resolved.name} ({resolved.reason})", err=True)
    click.echo(build_with_progress(source, output_dir, build_options).path)


def build_with_progress(
    model: str | Path, output_dir: str | Path, options: "BuildOptions"
) -> "BuildResult":
    """Builds an engine, with its progress and notices on stderr."""
    from trtstack_builder import build_engine

    click.echo(f"Building {model} ({options.target}, {options.qformat})", err=True)
    start = time.monotonic()
    with _progress_bar() if sys.stderr.isatty() else _progress_lines() as report:
        result = build_engine(model, output_dir, options, report)
    for notice in result.notices:
        click.echo(f"note: {notice}", err=True)
    megabytes = (result.path / "rank0.engine").stat().st_size / 1e6
    click.echo(f"Built {megabytes:,.1f} MB in {time.monotonic() - start:.1f} s", err=True)
    return result


@contextmanager
def _progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task("")

    def report(stage: str, done: int, total: int) -> None:
        bar.update(task, description=stage, completed=done, total=total)
        bar.start()  # no sooner, since a download draws bars of its own

    try:
        yield report
    finally:
        bar.stop()


@contextmanager
def _progress_lines() -> Iterator[Callable[[str, int, int], None]]:
    """For a log: a line for each quarter of a stage."""
    reported: set[tuple[str, int]] = set()

    def report(stage: str, done: int, total: int) -> None:
        if done < total and (quarter := (stage, 4 * done // total)) not in reported:
            reported.add(quarter)
            click.echo(f"{stage}: {100 * done // total}%" if done else stage, err=True)

    yield report
