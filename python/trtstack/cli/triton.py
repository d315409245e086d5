"""`trtstack triton`: write a Triton model repository."""

import shlex
from pathlib import Path

import click

from trtstack.cli.options import option
from trtstack.cli.runtime_options import RuntimeOptions, runtime_options
from trtstack.engine import Engine
from trtstack.frontend.limits import DEFAULT_QUEUE_SIZE
from trtstack.triton.repository import Export, write_repository
from trtstack.triton.settings import DEFAULT_HANG_TIMEOUT, Settings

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
@option(
    "--name", "Call the models NAME_ensemble and so on, beside another engine's.", metavar="NAME"
)
@option(
    "--model-version",
    "The version of trtstack_executor to write.  [default: its highest, or 1]",
    type=click.IntRange(1),
    metavar="N",
)
@click.option(
    "--decoupled/--no-decoupled",
    default=None,
    help="Decoupled models can stream, but Triton refuses them unary gRPC and /infer.  "
    "[default: ensemble and tensorrt_llm_bls are; tensorrt_llm only if it was]",
)
@option(
    "--llm-api",
    "Give tensorrt_llm's `streaming` and `stop` the shape [1], as gRPC clients of the LLM API's "
    "backend send them.",
    is_flag=True,
)
@option(
    "--response-per-sequence",
    "Answer every plain request of several rows or sequences with a response for each. Only a "
    "gRPC stream can then send one. Implies --decoupled.",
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
@option(
    "--hang-timeout",
    f"Restart an executor whose step takes longer.  [default: {DEFAULT_HANG_TIMEOUT}]",
    type=click.IntRange(1),
    default=DEFAULT_HANG_TIMEOUT,
    metavar="SECONDS",
)
@runtime_options
def command(
    engine: Path,
    output_dir: Path,
    name: str | None,
    model_version: int | None,
    decoupled: bool | None,
    llm_api: bool,
    response_per_sequence: bool,
    exclude_input_in_output: bool,
    copy_engine: bool,
    max_queue_size: int,
    hang_timeout: int,
    runtime: RuntimeOptions,
) -> None:
    """Serve ENGINE from Triton, to clients written for TensorRT-LLM.

    Prints the command that starts Triton. The python3 on its path must be able to import trtstack.
    """
    export = Export(
        name=name,
        version=model_version,
        decoupled=decoupled,
        response_per_sequence=response_per_sequence,
        llm_api=llm_api,
        copy_engine=copy_engine,
    )
    settings = Settings(
        exclude_input_in_output=exclude_input_in_output,
        max_queue_size=max_queue_size,
        hang_timeout=hang_timeout,
        runtime=runtime,
    )
    write_repository(Engine.open(engine), output_dir, settings, export)
    click.echo(f"Wrote {output_dir}. Start it with:", err=True)
    path = output_dir.absolute()
    click.echo(shlex.join(["tritonserver", f"--model-repository={path}", *_ADDRESSES]))
