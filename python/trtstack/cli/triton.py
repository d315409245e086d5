"""`trtstack triton`: write a Triton model repository."""

import re
import shlex
from pathlib import Path

import click

from trtstack.cli.runtime_options import RuntimeOptions, option, runtime_options
from trtstack.engine import Engine
from trtstack.frontend.limits import DEFAULT_QUEUE_SIZE
from trtstack.triton.repository import write_repository

# Triton's own default for each is every interface.
_ADDRESSES = [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]


@click.command()
@click.argument("engine", type=click.Path(path_type=Path))
@option(
    "--output-dir",
    "The model repository. Other models in it stay.",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="REPOSITORY",
    required=True,
)
@click.option(
    "--decoupled/--no-decoupled",
    default=True,
    help="Decoupled models can stream, but Triton refuses them unary gRPC and /infer.  "
    "[default: decoupled]",
)
@option(
    "--response-per-sequence",
    "Answer a plain request of several rows or sequences with a response for each, as "
    "TensorRT-LLM does. Only a gRPC stream can then send one.",
    is_flag=True,
)
@option(
    "--exclude-input-in-output",
    "Leave the prompt out of plain responses, unless a request says otherwise.",
    is_flag=True,
)
@click.option(
    "--copy-engine/--no-copy-engine",
    default=True,
    help="Put the engine in the repository, by hard links where possible, or only its path.  "
    "[default: copy]",
)
@option(
    "--max-queue-size",
    f"Sequences accepted beyond a full batch; more are refused.  [default: {DEFAULT_QUEUE_SIZE}]",
    type=click.IntRange(0),
    default=DEFAULT_QUEUE_SIZE,
    metavar="N",
)
@runtime_options
def command(
    engine: Path,
    output_dir: Path,
    decoupled: bool,
    response_per_sequence: bool,
    exclude_input_in_output: bool,
    copy_engine: bool,
    max_queue_size: int,
    runtime: RuntimeOptions,
) -> None:
    """Serve ENGINE from Triton, to clients written for TensorRT-LLM.

    Prints the command that starts Triton. Its Python backend must be able to import trtstack.
    """
    write_repository(
        Engine.open(engine),
        output_dir,
        runtime,
        decoupled=decoupled,
        response_per_sequence=response_per_sequence,
        exclude_input=exclude_input_in_output,
        copy_engine=copy_engine,
        max_queue_size=max_queue_size,
    )
    path = str(output_dir.absolute())
    if not re.fullmatch(r"[\w@%+=:,./-]+", path):
        click.echo(
            f"Wrote {output_dir}. Triton's Python backend hands a model's path to a shell, so "
            "move or mount the folder at a path with no spaces or quotes. Then start it with:",
            err=True,
        )
        path = "/models"
    else:
        click.echo(f"Wrote {output_dir}. Start it with:", err=True)
    click.echo(shlex.join(["tritonserver", f"--model-repository={path}", *_ADDRESSES]))
