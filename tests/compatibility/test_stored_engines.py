"""Engines of every format version keep opening and keep their meaning. Never change the files."""

import json

import numpy as np
import pytest

from compatibility.make_engines import (
    CONVERSATION,
    ENGINES,
    SHORT_CONVERSATION,
    VERSION_2_ENGINES,
    observe,
)
from robustness.stored import STORED
from support.retrievers import cosines, embeddings
from trtstack import LLM

FOLDERS = [STORED / name for name in ENGINES]
FOLDERS += [STORED.with_name("version-2") / name for name in VERSION_2_ENGINES]
each_engine = pytest.mark.parametrize("engine", FOLDERS, ids=lambda folder: folder.name)


@pytest.mark.parametrize("kernels", ["", "portable"], ids=["fastest", "portable"])
@each_engine
def test_a_stored_engine_scores_a_conversation_as_it_did(engine, kernels, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CPU_KERNELS", kernels)
    expected, seen = json.loads(engine.with_suffix(".json").read_text()), observe(engine)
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


def test_a_stored_encoder_embeds_as_it_did(trtstack):
    engine = STORED.with_name("version-2") / "encoder-int8"
    expected = json.loads(engine.with_suffix(".json").read_text())
    with LLM(engine) as llm:
        assert cosines(embeddings(llm, [*expected]), np.array([*expected.values()])).min() > 0.9995
    status, output, _ = trtstack("inspect", engine, "--verify")
    assert status == 0 and "Verified" in output and "encoder_attention" in output


@each_engine
def test_a_stored_engine_can_be_inspected_and_is_unchanged(engine, trtstack):
    status, output, _ = trtstack("inspect", engine, "--verify")
    assert status == 0 and "Verified" in output


def test_a_new_engine_is_one_that_the_released_reader_refuses(tiny_llama, engine_for):
    """That reader skips unknown fields, but takes no other version than 1."""
    engine = engine_for(tiny_llama)
    assert json.loads((engine / "config.json").read_text())["format_version"] == 2
    assert (engine / "rank0.engine").read_bytes()[8] == 2
