"""Engines that embed or score, against the cpu target's."""

import numpy as np
import pytest

from support.retrievers import MINILM, QUERY, TEXTS, cosines, embeddings, scores
from trtstack import LLM

slow = pytest.mark.slow
LIMITS = {"max_batch_size": 4, "max_num_tokens": 256}


@pytest.mark.parametrize(
    ("family", "mode", "options"),
    [
        ("Bert", "mean", {}),
        pytest.param("XLMRoberta", "cls", {"dtype": "bfloat16"}, marks=slow),
        pytest.param("Bert", "max", {"qformat": "int8"}, marks=slow),
        pytest.param("Bert", "mean", {"qformat": "fp8"}, marks=slow),
        pytest.param("Bert", "mean", {"qformat": "int4"}, marks=slow),
        pytest.param("Qwen3", "lasttoken", {"max_num_tokens": 64}, marks=slow),
    ],
)
def test_embeddings(family, mode, options, card, tiny_retriever, engine_for):
    model = tiny_retriever("embedder", family, mode)
    with LLM(engine_for(model)) as cpu:
        expected = embeddings(cpu, TEXTS)
    with LLM(engine_for(model, target="cuda", **LIMITS | options)) as llm:
        packed = embeddings(llm, TEXTS)
        assert np.array_equal(embeddings(llm, TEXTS[:2:-1]), packed[:2:-1])
    least = {"fp8": 0.98, "int4": 0.9}.get(options.get("qformat"), 0.999)
    assert cosines(packed, expected).min() > least


@pytest.mark.parametrize(
    ("family", "head"),
    [("Bert", "ForSequenceClassification"), pytest.param("Qwen3", "ForCausalLM", marks=slow)],
)
def test_scores_after_a_first_start(
    family, head, card, tiny_retriever, engine_for, monkeypatch, tmp_path, capfd
):
    monkeypatch.setenv("TRTSTACK_SKIP_SELF_TEST", "0")
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))
    model = tiny_retriever("reranker", family, head)
    with LLM(engine_for(model)) as cpu, LLM(engine_for(model, target="cuda", **LIMITS)) as llm:
        expected = scores(cpu, QUERY, TEXTS[:3])
        assert scores(llm, QUERY, TEXTS[:3]) == pytest.approx(expected, abs=2e-3)
    assert "checking" in capfd.readouterr().err


@slow
def test_real_weights(card, engine_for):
    with LLM(engine_for(MINILM)) as cpu, LLM(engine_for(MINILM, target="cuda", **LIMITS)) as llm:
        assert cosines(embeddings(llm, TEXTS[:3]), embeddings(cpu, TEXTS[:3])).min() > 0.9999
