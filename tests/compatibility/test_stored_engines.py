"""Engines of every format version keep opening and keep their meaning. Never change the files."""

import json

import numpy as np
import pytest

from compatibility.make_engines import CONVERSATION, ENGINES, SHORT_CONVERSATION, observe
from robustness.stored import STORED


@pytest.mark.parametrize("kernels", ["", "portable"], ids=["fastest", "portable"])
@pytest.mark.parametrize("name", ENGINES)
def test_a_stored_engine_scores_a_conversation_as_it_did(name, kernels, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CPU_KERNELS", kernels)
    expected, seen = json.loads((STORED / f"{name}.json").read_text()), observe(STORED / name)
    assert seen["tokens"] == expected["tokens"]
    # Kernel sets differ in the last place, which can tip an int8 rounding or, rarely, the choice
    # of an expert. A misread layout moves every score by about the spread of the scores.
    errors = np.abs(np.subtract(seen["logprobs"], expected["logprobs"]))
    assert np.std(expected["logprobs"]) > 1
    assert np.median(errors) < 0.02 and np.quantile(errors, 0.95) < 0.1


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_a_stored_longrope_engine_keeps_its_factors(version):
    folder = STORED.with_name(version)
    for name, conversation in (("longrope", CONVERSATION), ("longrope-short", SHORT_CONVERSATION)):
        expected = json.loads((folder / f"{name}.json").read_text())["logprobs"]
        seen = observe(folder / "longrope", conversation)["logprobs"]
        np.testing.assert_allclose(seen, expected, atol=0.02)


@pytest.mark.parametrize("name", ENGINES)
def test_a_stored_engine_can_be_inspected_and_is_unchanged(name, trtstack):
    status, output, _ = trtstack("inspect", STORED / name, "--verify")
    assert status == 0 and "Verified" in output
