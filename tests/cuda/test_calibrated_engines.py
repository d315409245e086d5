"""Calibrated cuda engines, measured as `trtstack eval` does it."""

import pytest

from accuracy.cuda_reference import LIMITS
from trtstack.quality import QualityOptions, build_engine, evaluate
from trtstack_builder import BuildOptions


@pytest.mark.parametrize(
    ("qformat", "plain", "kv_cache_dtype"),
    [("int4_awq", "int4", "auto"), ("int8_sq", "int8", "auto"), ("fp8", "fp8", "fp8")],
)
def test_a_calibrated_engine_is_about_as_close_as_a_plain_one(
    qformat, plain, kv_cache_dtype, card, tiny_llama, engine_for, tmp_path
):
    """Random weights give calibration little to find, but a misread scale would show at once."""
    settings = LIMITS | {"kv_cache_dtype": kv_cache_dtype}
    quality = QualityOptions(calib_size=8, calib_max_seq_length=64)
    built = build_engine(tiny_llama, tmp_path, BuildOptions(qformat=qformat, **settings), quality)
    calibrated, uncalibrated = (
        evaluate(engine, windows=1, length=32).mean_kl
        for engine in (built.path, engine_for(tiny_llama, qformat=plain, **settings))
    )
    assert 0 < calibrated < 2 * uncalibrated
