"""Whole engines on a real GPU, with whichever TensorRT is installed."""

import pytest

from accuracy.comparison import random_ids
from tensorrt_target.reference import CASES, bound_for, error_of_engine
from trtstack_machine import tensorrt_install
from trtstack_machine.gpu import find_library, probe_gpus

pytestmark = pytest.mark.gpu


@pytest.fixture
def sm():
    probe = probe_gpus()
    if probe.usable_gpu is None:
        pytest.skip(f"needs a GPU: {probe.why_no_gpu}")
    if find_library(tensorrt_install.BACKEND_LIBRARY) is None:
        pytest.skip(tensorrt_install.NO_BACKEND)
    return probe.usable_gpu.sm


@pytest.mark.parametrize(
    ("family", "options"), [case for case in CASES if "gpu_arch" not in case.values[1]]
)
def test_logits_match_transformers(family, options, sm, tiny_checkpoint, engine_for):
    if len(probe_gpus().gpus) < options.get("tp_size", 1):
        pytest.skip(f"needs {options['tp_size']} GPUs")
    checkpoint = tiny_checkpoint(family)
    engine = engine_for(checkpoint, target="tensorrt", max_batch_size=16, **options)
    error = error_of_engine(engine, checkpoint, options, sm, random_ids(290))
    assert error < bound_for(options, sm)
