"""Refuses what calibration or evaluation cannot do, before any weight is fetched."""

from pathlib import Path

from trtstack.quality.evaluation import LENGTH, NO_TOKENIZER, WINDOWS
from trtstack.quality.options import QualityOptions
from trtstack_builder import BuildError, BuildOptions
from trtstack_builder.engine.directory import check_destination, check_free_space
from trtstack_builder.pipeline.prepare import PreparedBuild
from trtstack_machine import gpu
from trtstack_machine.safe_writes import check_apart

_FLOAT_BYTES = 4


def check_options(options: BuildOptions, quality: QualityOptions) -> None:
    """Needs no checkpoint."""
    if options.random_weights:
        raise BuildError("--random-weights leaves no model to calibrate or to evaluate")
    is_quantized = options.qformat != "full_prec" or options.kv_cache_dtype != "auto"
    if quality.asks_for_calibration and not is_quantized:
        raise BuildError("there is nothing to calibrate: give a --qformat or a --kv-cache-dtype")
    if quality.max_kl and options.qformat == "full_prec":
        raise BuildError("--max-kl needs a --qformat to start from, such as int4")
    if quality.asks_for_evaluation and options.target != "cpu" and (lack := _lack_of(options)):
        raise BuildError(
            f"--eval and --max-kl run the {options.target} engine, but {lack}: "
            "build without them, and run `trtstack eval` where the engine can run"
        )


def _lack_of(options: BuildOptions) -> str | None:
    """Why this machine cannot run a GPU engine."""
    if (probe := gpu.probe_gpus()).usable_gpu is None:
        return probe.why_no_gpu
    if len(probe.gpus) < options.tp_size:
        return f"it has {options.tp_size} ranks, and this machine {len(probe.gpus)} GPUs"
    if options.target == "cuda" and gpu.find_cuda_backend() is None:
        return "the CUDA back end is not installed"
    return None


def check_model(preview: PreparedBuild, quality: QualityOptions) -> None:
    if preview.is_prequantized and (quality.asks_for_calibration or quality.max_kl):
        raise BuildError(
            "the checkpoint is already quantized, so calibration and --max-kl cannot apply: "
            "give the unquantized model"
        )
    if (quality.calib_max_seq_length or 0) > preview.dims.max_positions:
        raise BuildError(
            f"--calib-max-seq-length {quality.calib_max_seq_length} exceeds the model's "
            f"{preview.dims.max_positions} positions"
        )
    if (quality.calib_text or quality.eval_text) and "tokenizer.json" not in preview.text.files:
        raise BuildError(NO_TOKENIZER)


def check_inputs(destination: Path, quality: QualityOptions) -> None:
    """The engine that a build replaces cannot also be what it reads."""
    given = (quality.calib_text, quality.eval_text, quality.reference)
    inputs = [Path(path).expanduser() for path in given if path]
    try:
        for name in check_destination(destination):
            check_apart(destination / name, inputs)
    except ValueError as error:
        raise BuildError(str(error)) from None


def check_disk(
    folder: Path, preview: PreparedBuild, quality: QualityOptions, calib_tokens: int, writer: int
) -> None:
    """The engine, and all that lies beside it. The `writer`'s bytes are freed before the rest."""
    dims, needed = preview.dims, preview.stored_bytes
    evaluated_tokens = WINDOWS * LENGTH if quality.asks_for_evaluation else 0
    needed += _FLOAT_BYTES * 2 * dims.hidden_size * (calib_tokens + evaluated_tokens)
    if calib_tokens:
        needed += preview.stored_bytes  # the rounded matrices
    if quality.max_kl:  # two engines of up to 16 bits, and the reference's logits
        needed += 2 * 2 * sum(matrix.rows * matrix.columns for matrix in preview.matrices)
        needed += _FLOAT_BYTES * evaluated_tokens // 2 * dims.vocab_size
    check_free_space(folder, max(needed, writer))
