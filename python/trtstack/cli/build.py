"""`trtstack build`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from trtstack.cli.tables import aligned, evaluation_rows
from trtstack.engine import Engine, is_engine
from trtstack.engine.hashes import verify_hashes
from trtstack.support.progress import show_notice
from trtstack_machine.gpu import resolve_target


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
@_option("--tokenizer", metavar="MODEL", help="Take the tokenizer and chat templates from here.")
@_option(
    "--ignore-model-code",
    is_flag=True,
    help="Build the standard architecture even if the config names custom code (auto_map).",
)
@_choice("--target", "auto|cpu|cuda|tensorrt", "auto takes cuda where there is a usable GPU.")
@_choice("--dtype", "auto|float32|bfloat16|float16", "auto takes the checkpoint's type.")
@_choice("--qformat", "full_prec|fp8|int8|int4|int8_sq|int4_awq", "How the weights are quantized.")
@_choice("--kv-cache-dtype", "auto|fp8|int8", "The KV cache's type. int8 needs the cpu target.")
@_option(
    "--tp-size",
    type=int,
    default=1,
    metavar="N",
    show_default=True,
    help="Tensor parallelism: split the model over N GPUs, or groups of CPU threads.",
)
@_limit("--max-seq-len", "Prompt plus output.  [default: the model's limit]")
@_limit("--max-batch-size", "Sequences in a batch.  [default: cpu 64, GPU up to 2048]")
@_limit("--max-num-tokens", "Tokens in a batch.  [default: cpu 256, GPU up to 8192]")
@_limit("--tokens-per-block", "Tokens in a block of the KV cache.  [default: 32]")
@_limit("--awq-block-size", "Weights in an int4 group: 32, 64 or 128.  [default: the target's]")
@_option("--calibrate", is_flag=True, help="Calibrate the quantization on sample text (GPTQ).")
@_option(
    "--calib-text",
    metavar="FILE",
    help="A file or folder of text, JSON Lines, CSV or chats.  [default: samples from the model]",
)
@_limit("--calib-size", "Samples of text to calibrate on.  [default: 32]")
@_limit("--calib-max-seq-length", "Tokens in each sample.  [default: 256]")
@_limit("--calib-batch-size", "Samples at once.  [default: 8]")
@click.option("--eval", "evaluate", is_flag=True, help="Measure and store the quantization loss.")
@_option("--eval-text", metavar="FILE", help="Measure on this.  [default: samples from the model]")
@_option("--reference", metavar="MODEL", help="Measure against this.  [default: MODEL]")
@_option("--max-kl", type=float, metavar="X", help="Raise precision until the mean KL is within X.")
@_option("--random-weights", is_flag=True, help="Build from config.json alone, for timing.")
@_option("--gpu-arch", metavar="sm_NN", help="Have TensorRT-RTX build for this card, with no GPU.")
@_option("--keep-onnx", is_flag=True, help="Keep the graph that TensorRT compiled.")
@_option("--gather-context-logits", is_flag=True, hidden=True)
@_option("--gather-generation-logits", is_flag=True, hidden=True)
def command(
    model: str | None,
    model_dir: str | None,
    output_dir: str,
    target: str,
    **options: Any,
) -> None:
    """Compile a model into an engine directory.

    MODEL is a name on the Hugging Face Hub, or a folder with config.json and safetensors weights.
    If it is an engine, it is copied with the limits that are given.
    """
    # These are slow to import, and `--help` needs none of them.
    from trtstack.quality import QualityOptions
    from trtstack.quality.build_progress import build_with_progress
    from trtstack_builder import BuildOptions

    source = model if model is not None else model_dir
    if source is None or None not in (model, model_dir):
        raise click.UsageError("give the model once: as MODEL, or with --model-dir")
    if not output_dir:
        raise click.UsageError("--output-dir is empty")
    if is_engine(path := Path(source).expanduser()):
        click.echo(_copy(Engine.open(path), output_dir, {"target": target, **options}))
        return
    quality = QualityOptions(
        **{field.name: options.pop(field.name) for field in dataclasses.fields(QualityOptions)}
    )
    resolved = resolve_target(target)
    build_options = BuildOptions(target=resolved.name, **options)
    if resolved.reason is not None:
        click.echo(f"Target: {resolved.name} ({resolved.reason})", err=True)
    engine = build_with_progress(source, output_dir, build_options, quality)
    if evaluation := Engine.open(engine).config.get("evaluation"):
        click.echo("\n".join(aligned(evaluation_rows(evaluation))), err=True)
    click.echo(engine)


def _copy(engine: Engine, output_dir: str, options: dict[str, Any]) -> Path:
    """So that TensorRT-LLM's two steps, quantize.py and trtllm-build, can both be this command."""
    from trtstack_builder.pipeline.copy import STORED, copy_engine

    source_of = click.get_current_context().get_parameter_source
    default = click.core.ParameterSource.DEFAULT
    given = {name: value for name, value in options.items() if source_of(name) is not default}
    stored = {name: given.pop(name) for name in STORED if name in given}
    engine.check_built_with(given)
    verify_hashes(engine)
    return copy_engine(engine.path, output_dir, stored, show_notice)
