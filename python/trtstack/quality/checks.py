"""Refuses what calibration or evaluation cannot do, before any weight is fetched."""

import math
from pathlib import Path

from trtstack.quality.evaluation import LENGTH, NO_TOKENIZER, WINDOWS
from trtstack.quality.options import QualityOptions
from trtstack_builder import BuildError, BuildOptions
from trtstack_builder.engine.directory import check_destination, check_free_space
from trtstack_builder.pipeline.prepare import PreparedBuild
from trtstack_builder.pipeline.size import least_engine_bytes
from trtstack_machine import gpu
from trtstack_machine.safe_writes import check_apart

_FLOAT_BYTES = 4
_CONFIG_BYTES, _OPERATION_BYTES = 1 << 14, 64


def check_options(options: BuildOptions, quality: QualityOptions) -> None:
    """Needs no checkpoint."""
    if options.random_weights:
        raise BuildError("--random-weights leaves no model to calibrate or to evaluate")
    is_quantized = options.qformat != "full_prec" or options.kv_cache_dtype != "auto"
    if quality.asks_for_calibration and not is_quantized:
        raise BuildError("there is nothing to calibrate: give a --qformat or a --kv-cache-dtype")
    if quality.budget_flag and options.qformat == "full_prec":
        raise BuildError(f"{quality.budget_flag} needs a --qformat to start from, such as int4")
    if quality.scores_engines and options.target != "cpu" and (lack := _lack_of(options)):
        raise BuildError(
            f"--eval, --max-kl and --max-size run the {options.target} engine, but {lack}: "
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
    if preview.pooling:
        raise BuildError(
            "calibration, --eval, --max-kl and --max-size are for a model that generates text"
        )
    if preview.is_prequantized and (quality.asks_for_calibration or quality.budget_flag):
        raise BuildError(
            "the checkpoint is already quantized, so calibration, --max-kl and --max-size cannot "
            "apply: give the unquantized model"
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


def spare_bytes(preview: PreparedBuild, max_size: int) -> int:
    """What --max-size leaves, at most, beside the engine in which no matrix is raised."""
    least = least_engine_bytes(preview)
    if max_size < least:
        raise too_small(preview, max_size, least + record_bytes(preview))
    return max_size - least


def record_bytes(preview: PreparedBuild) -> int:
    """Enough for config.json, and for what calibration adds to the plans."""
    return _CONFIG_BYTES + _OPERATION_BYTES * len(preview.graph) * preview.options.tp_size


def too_small(preview: PreparedBuild, max_size: int, smallest: int) -> BuildError:
    return BuildError(
        f"no engine meets --max-size {max_size / 1e6:g}MB: with --qformat "
        f"{preview.options.qformat} the smallest has {math.ceil(smallest / 1e4) / 100:.2f}MB"
    )


def check_disk(
    folder: Path, preview: PreparedBuild, quality: QualityOptions, calib_tokens: int, writer: int
) -> None:
    """The engine, and all that lies beside it. The `writer`'s bytes are freed before the rest."""
    dims, needed = preview.dims, preview.stored_bytes
    evaluated_tokens = WINDOWS * LENGTH if quality.scores_engines else 0
    needed += _FLOAT_BYTES * 2 * dims.hidden_size * evaluated_tokens
    if calib_tokens:  # the rounded matrices, and the widest one's inputs in up to two models
        widest = max(matrix.columns for matrix in preview.matrices) + dims.hidden_size
        needed += preview.stored_bytes + _FLOAT_BYTES * 2 * widest * calib_tokens
    if quality.budget_flag:  # two engines of up to 16 bits, and the reference's logits
        needed += 2 * 2 * sum(matrix.rows * matrix.columns for matrix in preview.matrices)
        needed += _FLOAT_BYTES * evaluated_tokens // 2 * dims.vocab_size
    check_free_space(folder, max(needed, writer))
