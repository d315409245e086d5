"""`trtstack build`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from trtstack.cli.options import Size, option
from trtstack.cli.tables import aligned, evaluation_rows
from trtstack.engine import Engine, is_engine
from trtstack.engine.hashes import verify_hashes
from trtstack.support.progress import show_notice


def _choice(flag: str, choices: str, help_text: str) -> Callable[[Any], Any]:
    """BuildOptions checks the value. The first choice is the default."""
    default = choices.partition("|")[0]
    return option(flag, help_text, default=default, metavar=f"[{choices}]", show_default=True)


def _limit(flag: str, help_text: str) -> Callable[[Any], Any]:
    return option(flag, help_text, type=int, metavar="N")


@click.command("build")
@click.argument("model", required=False)
@option("--output-dir", "Where the engine goes.", "-o", required=True, metavar="DIR")
@option("--model-dir", "Another way to give MODEL.", "--checkpoint_dir", metavar="DIR")
@option("--revision", "A hub model's branch, tag or commit.", metavar="NAME")
@option("--tokenizer", "Take the tokenizer and chat templates from here.", metavar="MODEL")
@option("--draft-head", "Speculate with this EAGLE-3 or DFlash head.", metavar="DIR")
@option("--mtp", "Speculate with the checkpoint's own MTP layer.", is_flag=True)
@option(
    "--ignore-model-code",
    "Build the standard architecture even if the config names custom code (auto_map).",
    is_flag=True,
)
@_choice("--target", "auto|cpu|cuda|tensorrt", "auto takes cuda where there is a usable GPU.")
@option("--gpu", "Refuse, before any download, unless it fits this card.", metavar="NAME")
@_choice("--task", "auto|generate|embed|score", "auto takes what the checkpoint is made for.")
@_choice("--dtype", "auto|float32|bfloat16|float16", "auto takes the checkpoint's type.")
@_choice(
    "--qformat",
    "full_prec|fp8|int8|int4|int8_sq|int4_awq|lut4|mxfp4|nvfp4|fp8_block",
    "How the weights are quantized.",
)
@_choice("--kv-cache-dtype", "auto|fp8|int8", "The KV cache's type. int8 needs the cpu target.")
@option(
    "--tp-size",
    "Tensor parallelism: split the model over N GPUs, or groups of CPU threads.",
    type=int,
    default=1,
    metavar="N",
    show_default=True,
)
@_limit("--moe-tp-size", "Split each expert by width over N ranks.  [default: chosen]")
@_limit("--moe-ep-size", "Expert parallelism: deal the experts to N groups of ranks.")
@_limit("--max-seq-len", "Prompt plus output.  [default: the model's limit]")
@_limit("--max-batch-size", "Sequences in a batch.  [default: cpu 64, GPU up to 2048]")
@_limit("--max-num-tokens", "Tokens in a batch.  [default: cpu 256, GPU up to 8192]")
@_limit("--tokens-per-block", "Tokens in a block of the KV cache.  [default: 32]")
@_limit("--awq-block-size", "Weights in an int4 or lut4 group: 32, 64 or 128.")
@option("--fp8-expert-inputs", "Multiply FP8 experts in FP8 on Hopper.", is_flag=True)
@option("--fp4-inputs", "Multiply nvfp4 or mxfp4 in FP4 on Blackwell (W4A4).", is_flag=True)
@option(
    "--max-image-tokens", "The most tokens of one image. 0 leaves the vision tower out.", type=int
)
@option("--fp8-head", "Store the LM head and the embedding in FP8.", is_flag=True)
@option("--calibrate", "Calibrate the quantization on sample text (GPTQ).", is_flag=True)
@option(
    "--calib-text",
    "A file or folder of text, JSON Lines, CSV or chats.  [default: samples from the model]",
    metavar="FILE",
)
@_limit("--calib-size", "Samples of text to calibrate on.  [default: 32, or 64 at four bits]")
@_limit("--calib-max-seq-length", "Tokens in each sample.  [default: 256]")
@_limit("--calib-batch-size", "Samples at once.  [default: 8]")
@click.option("--eval", "evaluate", is_flag=True, help="Measure and store the quantization loss.")
@option("--eval-text", "Measure on this.  [default: samples from the model]", metavar="FILE")
@option("--reference", "Measure against this.  [default: MODEL]", metavar="MODEL")
@option("--max-kl", "Raise precision until the mean KL is within X.", type=float, metavar="X")
@option("--max-size", "Raise precision as far as SIZE allows, such as 5GB.", type=Size())
@option("--random-weights", "Build from config.json alone, for timing.", is_flag=True)
@option("--gpu-arch", "Have TensorRT-RTX build for this card, with no GPU.", metavar="sm_NN")
@option("--keep-onnx", "Keep the graph that TensorRT compiled.", is_flag=True)
@option("--gather-context-logits", "", is_flag=True, hidden=True)
@option("--gather-generation-logits", "", is_flag=True, hidden=True)
def command(model: str | None, model_dir: str | None, output_dir: str, **options: Any) -> None:
    """Compile a model into an engine directory.

    MODEL is a name on the Hugging Face Hub, or a folder with config.json and safetensors weights.
    If it is an engine, it is copied with the limits that are given.
    """
    from trtstack.quality.build_progress import build_with_progress  # slow, and not for `--help`

    source = model if model is not None else model_dir
    if source is None or None not in (model, model_dir):
        raise click.UsageError("give the model once: as MODEL, or with --model-dir")
    if not output_dir:
        raise click.UsageError("--output-dir is empty")
    if is_engine(path := Path(source).expanduser()):
        if options["gpu"] is not None:
            raise click.UsageError(f"--gpu is for a model, and {source} is an engine")
        click.echo(_copy(Engine.open(path), output_dir, options))
        return
    engine = build_with_progress(source, output_dir, options)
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
