"""Embeddings and scores on the CPU, against sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.retrievers import (
    E5,
    MINILM,
    MS_MARCO,
    QUERY,
    TEXTS,
    TOO_LONG,
    cosines,
    embeddings,
    save_backbone,
    scores,
    their_embeddings,
    their_scores,
)
from trtstack import LLM

slow = pytest.mark.slow
CUT = {"truncate_prompt_tokens": -1}
_LICENSE = (Path(__file__).parents[2] / "LICENSE").read_text().split("\n\n")
PROSE = [" ".join(each.split()) for each in _LICENSE[3:20:2]] + [" ".join(_LICENSE)]
PROSE += ["", ".", "cats", "12345", "Ünïcode, 漢字 and [SEP] too", "Who may copy the work?"]


@pytest.mark.parametrize(
    ("family", "mode", "settings"),
    [
        ("Bert", "mean", {}),
        ("XLMRoberta", "cls", {"normalize": False}),
        ("Qwen3", "lasttoken", {}),
        pytest.param("Bert", "mean", {"include_prompt": False}, marks=slow),
        pytest.param(
            "Bert", "lasttoken", {"hidden_size": 144, "num_attention_heads": 2}, marks=slow
        ),
        pytest.param(
            "Roberta", "max", {"num_attention_heads": 1, "hidden_act": "relu"}, marks=slow
        ),
    ],
)
def test_embeddings(family, mode, settings, tiny_retriever, engine_for):
    model, texts = tiny_retriever("embedder", family, mode, **settings), [*TEXTS, TOO_LONG]
    with LLM(engine_for(model)) as llm:
        ours = embeddings(llm, texts, prompt_name="query", **CUT)
    assert ours == pytest.approx(their_embeddings(model, texts, prompt_name="query"), abs=2e-5)


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("Bert", "ForSequenceClassification", {}),
        ("Qwen3", "ForCausalLM", {"tie_word_embeddings": True}),
        pytest.param("XLMRoberta", "ForSequenceClassification", {}, marks=slow),
        pytest.param("Qwen3", "ForCausalLM", {}, marks=slow),
    ],
)
def test_scores(family, head, settings, tiny_retriever, engine_for):
    model, texts = tiny_retriever("reranker", family, head, **settings), [*TEXTS, TOO_LONG]
    with LLM(engine_for(model)) as llm:
        for query in (QUERY, TOO_LONG[:130]):
            ours = scores(llm, query, texts, prompt_name="query", **CUT)
            theirs = their_scores(model, query, texts, prompt_name="query")
            assert ours == pytest.approx(theirs, abs=2e-5)


@slow
def test_checkpoints_without_the_files_get_the_same_defaults(tmp_path, engine_for):
    masked = save_backbone(tmp_path / "masked", "XLMRoberta", "ForMaskedLM")
    with LLM(engine_for(masked)) as llm:
        assert embeddings(llm, TEXTS) == pytest.approx(their_embeddings(masked, TEXTS), abs=2e-5)
    causal = save_backbone(tmp_path / "causal", "Qwen3", "ForCausalLM")
    with LLM(engine_for(causal, task="embed")) as llm:
        assert embeddings(llm, TEXTS) == pytest.approx(their_embeddings(causal, TEXTS), abs=2e-5)


@slow
@pytest.mark.parametrize("head", ["ForCausalLM", "ForSequenceClassification"])
def test_qwen3_reranker_as_its_model_card_runs_it(head, tmp_path, engine_for):
    import transformers

    folder = save_backbone(tmp_path, "Qwen3", head, max_position_embeddings=512)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, f"Qwen3{head}").from_pretrained(folder)
    definition = json.loads((folder / "tokenizer.json").read_text()) | {"post_processor": None}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    asked = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        f"answer the query\n<Query>: {QUERY}\n"
    )
    shown = f"<Document>: {TEXTS[0]}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    ids = tokenizer(asked + shown, add_special_tokens=False, return_tensors="pt")
    logits, pair = model(**ids).logits[0].detach(), (asked, [shown])
    if head == "ForCausalLM":
        answers = logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])]
        expected, pair = answers.softmax(0)[1], (QUERY, TEXTS[:1])
    else:
        expected = logits[0].sigmoid()
    with LLM(engine_for(folder, task="score")) as llm:
        assert scores(llm, *pair) == pytest.approx([float(expected)], abs=2e-5)


@pytest.mark.real_model
@pytest.mark.parametrize("model", [MINILM, pytest.param(E5, marks=slow)])
def test_real_embedders(model, engine_for):
    theirs = their_embeddings(model, PROSE)
    with LLM(engine_for(model, dtype="float32")) as llm:
        assert np.abs(embeddings(llm, PROSE, **CUT) - theirs).max() < 1e-5
    with LLM(engine_for(model, qformat="int8")) as llm:
        assert cosines(embeddings(llm, PROSE, **CUT), theirs).min() > 0.99


@slow
def test_a_real_cross_encoder(engine_for):
    theirs = their_scores(MS_MARCO, PROSE[-1], PROSE)
    with LLM(engine_for(MS_MARCO, dtype="float32")) as llm:
        assert scores(llm, PROSE[-1], PROSE, **CUT) == pytest.approx(theirs, abs=1e-4)
    with LLM(engine_for(MS_MARCO, qformat="int8")) as llm:
        assert scores(llm, PROSE[-1], PROSE, **CUT) == pytest.approx(theirs, abs=0.15)


@slow
@pytest.mark.parametrize(
    ("qformat", "least"),
    [("fp8", 0.98), ("fp8_block", 0.98), ("int4", 0.9), ("mxfp4", 0.8), ("nvfp4", 0.9)],
)
def test_other_formats(qformat, least, tiny_retriever, engine_for):
    model = tiny_retriever("embedder", "Bert", "mean")
    with LLM(engine_for(model)) as exact, LLM(engine_for(model, qformat=qformat)) as rounded:
        assert least < cosines(embeddings(exact, TEXTS), embeddings(rounded, TEXTS)).min() < 0.99999
