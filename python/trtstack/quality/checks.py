"""Refuses what calibration or evaluation cannot do, before either has taken any time."""

from pathlib import Path

from trtstack.extras import require_extra
from trtstack.quality.evaluation import LENGTH, NO_TOKENIZER, WINDOWS
from trtstack.quality.options import QualityOptions
from trtstack_builder import BuildError, BuildOptions
from trtstack_builder.engine_dir import check_free_space
from trtstack_builder.outline import Outline
from trtstack_machine import gpu

_FLOAT_BYTES = 4


def check_options(options: BuildOptions, quality: QualityOptions) -> None:
    """Needs no checkpoint."""
    if options.random_weights:
        raise BuildError("--random-weights leaves no model to calibrate or to evaluate")
    is_quantized = options.qformat != "full_prec" or options.kv_cache_dtype == "fp8"
    if quality.asks_for_calibration and not is_quantized:
        raise BuildError("there is nothing to calibrate: give a --qformat, or --kv-cache-dtype fp8")
    if quality.max_kl and options.qformat == "full_prec":
        raise BuildError("--max-kl needs a --qformat to start from, such as int4")
    needs_gpu = quality.asks_for_evaluation and options.target != "cpu"
    if needs_gpu and (probe := gpu.probe_gpus()).usable_gpu is None:
        raise BuildError(
            f"--eval and --max-kl run the {options.target} engine, but {probe.why_no_gpu}: "
            "build without them, and run `trtstack eval` where there is a GPU"
        )


def check_model(outline: Outline, quality: QualityOptions, calibrates: bool) -> None:
    if outline.is_prequantized and (quality.asks_for_calibration or quality.max_kl):
        raise BuildError(
            "the checkpoint is already quantized, so calibration and --max-kl cannot apply: "
            "give the unquantized model"
        )
    if (quality.calib_max_seq_length or 0) > outline.dims.max_positions:
        raise BuildError(
            f"--calib-max-seq-length {quality.calib_max_seq_length} exceeds the model's "
            f"{outline.dims.max_positions} positions"
        )
    if (quality.calib_text or quality.eval_text) and not outline.has_tokenizer:
        raise BuildError(NO_TOKENIZER)
    if calibrates:
        try:
            require_extra("quantize", "calibration", "modelopt", "torch", "transformers")
        except ValueError as error:
            raise BuildError(str(error)) from None


def check_disk(
    destination: Path, outline: Outline, quality: QualityOptions, calibrates: bool
) -> None:
    """The engine, and all that lies beside it until the build ends."""
    as_floats = _FLOAT_BYTES * sum(matrix.rows * matrix.columns for matrix in outline.matrices)
    needed = outline.stored_bytes
    if quality.asks_for_evaluation or not quality.calib_text:
        needed += as_floats  # the reference engine
    if calibrates:
        needed += _FLOAT_BYTES * sum(m.columns**2 for m in outline.calibrated_matrices)
    if quality.max_kl:  # two engines of up to 16 bits, and the reference's logits
        needed += as_floats + _FLOAT_BYTES * WINDOWS * LENGTH // 2 * outline.dims.vocab_size
    check_free_space(destination, needed)
