"""Real weights, whose outliers random ones lack, in graphs that TensorRT-RTX has compiled.

Each is judged on real text against transformers, which measures its format's cost. Where only
weights are rounded, transformers with those weights leaves the graph's own error.
"""

import functools
import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer

from accuracy.comparison import load_reference, mean_kl, reference_logits
from support.checkpoints import GPT2, SMOLLM2
from support.real_models import FORMATS
from tensorrt_target.evaluator import Session
from tensorrt_target.reference import expected_logits
from trtstack.quality import QualityOptions, build_engine
from trtstack_builder import BuildOptions

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# Both are from Newton's Opticks.
TEXT = (
    "My design in this book is not to explain the properties of light by hypotheses, but to "
    "propose and prove them by reason and experiments."
)
CALIBRATION_TEXT = (
    "In a very dark chamber, at a round hole, about one third part of an inch broad, made in the "
    "shut of a window, I placed a glass prism, whereby the beam of the sun's light, which came in "
    "at that hole, might be refracted upwards toward the opposite wall of the chamber, and there "
    "form a coloured image of the sun. The axis of the prism was in this and the following "
    "experiments perpendicular to the incident rays."
)

# The most mean KL divergence from transformers, in the order of FORMATS: 1.5 to 3 times what each
# format was measured to cost on TEXT.
COST_BOUNDS = {
    SMOLLM2: dict(zip(FORMATS, [4e-5, 4e-3, 0.05, 0.01, 0.4, 0.22], strict=True)),
    GPT2: dict(zip(FORMATS, [6e-4, 0.04, 0.025, 0.1, 0.3, 0.25], strict=True)),
}
# FP8 activations round differently after the least change, so no simulation follows them.
SIMULATED = ("int8", "int4")
SIMULATION_BOUND = 1e-4  # float16's own error is about 1e-5


@functools.cache
def ids_and_logits(model):
    ids = AutoTokenizer.from_pretrained(model).encode(TEXT)
    return ids, reference_logits(load_reference(model), ids)


@functools.cache
def simulated_logits(model, name):
    return expected_logits(model, FORMATS[name], 89, [ids_and_logits(model)[0]])[0]


def graph_logits(engine, ids):
    """From a prefill, and a decode step that reads its cache."""
    session, prompt = Session(engine), ids[:-1]
    prefill = session.logits([prompt], range(len(prompt)))
    return np.concatenate([prefill, session.logits([ids[-1:]], [0])])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("model", [SMOLLM2, GPT2], ids=["SmolLM2", "GPT-2"])
def test_the_graph_matches_transformers(model, name, ranks, tmp_path):
    options, quality = FORMATS[name], QualityOptions()
    if name == "int4_awq":
        (text := tmp_path / "opticks.txt").write_text(CALIBRATION_TEXT)
        quality = QualityOptions(calib_text=str(text), calib_size=1, calib_max_seq_length=80)
    target = {"target": "tensorrt", "gpu_arch": "sm_89", "tp_size": ranks, "keep_onnx": True}
    engine = build_engine(model, tmp_path / "engine", BuildOptions(**target, **options), quality)
    ids, expected = ids_and_logits(model)
    actual = graph_logits(engine.path, ids)
    shutil.rmtree(engine.path)

    assert mean_kl(expected, actual) < COST_BOUNDS[model][name]
    if name in SIMULATED:
        assert mean_kl(simulated_logits(model, name), actual) < SIMULATION_BOUND
