"""`LLM.embed` and `LLM.score`: their bits, their options, and what they and the build refuse."""

import json

import numpy as np
import pytest

from support.retrievers import MAX_LENGTH, QUERY, TEXTS, TOO_LONG, cosines, embeddings, scores
from trtstack import LLM, RequestError
from trtstack.executor import Executor, KvCacheConfig
from trtstack.executor.pooler import PooledText
from trtstack_builder import BuildError


@pytest.fixture(scope="module")
def bert(tiny_retriever):
    return tiny_retriever("embedder", "Bert", "mean")


@pytest.fixture(scope="module")
def embedder(bert, engine_for):
    with LLM(engine_for(bert)) as llm:
        yield llm


@pytest.mark.parametrize("qformat", ["full_prec", "int8"])
@pytest.mark.parametrize(("family", "mode"), [("Bert", "mean"), ("Qwen3", "lasttoken")])
def test_bits_do_not_depend_on_the_batch(family, mode, qformat, tiny_retriever, engine_for):
    engine = engine_for(tiny_retriever("embedder", family, mode), qformat=qformat)
    with LLM(engine, num_threads=1) as llm:
        alone = np.concatenate([embeddings(llm, [text]) for text in TEXTS])
    small = {"max_num_tokens": 24, "kv_cache_config": KvCacheConfig(max_tokens=MAX_LENGTH)}
    for limits in ({}, {"max_batch_size": 2}, small if family == "Qwen3" else {}):
        with LLM(engine, num_threads=3, **limits) as llm:
            assert np.array_equal(embeddings(llm, TEXTS[::-1] * 3), np.tile(alone[::-1], (3, 1)))


@pytest.mark.parametrize("kernels", ["portable", "avx2", "avx512", "neon"])
def test_every_set_of_kernels_agrees(kernels, bert, embedder, engine_for, monkeypatch):
    expected = embeddings(embedder, TEXTS)
    monkeypatch.setenv("TRTSTACK_CPU_KERNELS", kernels)
    try:
        exact = LLM(engine_for(bert))
    except ValueError:
        pytest.skip(f"this processor has no {kernels}")
    with exact, LLM(engine_for(bert, qformat="int8")) as rounded:
        assert embeddings(exact, TEXTS) == pytest.approx(expected, abs=1e-5)
        assert cosines(embeddings(rounded, TEXTS), expected).min() > 0.999


def test_a_prompt_that_cannot_apply_is_refused(embedder):
    with pytest.raises(RequestError, match="not with token ids"):
        embedder.embed([[5, 6]], prompt="query: ")
    with pytest.raises(RequestError, match="in its instruction alone"):
        embedder.embed("a", prompt=TOO_LONG, truncate_prompt_tokens=-1)


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder, bert, engine_for):
    with pytest.raises(RequestError, match=f"input 1: .* {MAX_LENGTH} tokens.* has 182.* truncate"):
        embedder.embed(["a", TOO_LONG[:-4] + "row"])
    with pytest.raises(RequestError, match=r"input 1: .* characters"):
        embedder.embed(["a", TOO_LONG * 9999])
    [cut] = embedder.embed(TOO_LONG * 9999, truncate_prompt_tokens=6)
    assert cut == embedder.embed("many")[0]
    with LLM(engine_for(bert, max_num_tokens=MAX_LENGTH), max_seq_len=200) as longer:
        assert len(longer.embed(TOO_LONG)[0].prompt_token_ids) == 182


def test_dimensions_and_token_ids(embedder):
    [whole] = embedder.embed(QUERY)
    assert embedder.embed({"prompt_token_ids": whole.prompt_token_ids}) == [whole]
    start = np.array(whole.outputs.embedding[:10])
    [short] = embeddings(embedder, QUERY, dimensions=10)
    assert short == pytest.approx(start / np.linalg.norm(start), abs=1e-6)
    assert embedder.embed([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1, 9999]], {}, "outside the vocabulary"),
        ([[1 << 30]], {}, "outside the vocabulary"),
        (["a", []], {}, "input 1: it has no tokens"),
        (["a", None], {}, "neither text nor token ids"),
        ("\ud800", {}, "not valid Unicode"),
        ("a", {"dimensions": 129}, "from 1 to 128"),
        ("a", {"prompt_name": "x"}, "the model has"),
        ("a", {"truncate_prompt_tokens": 0}, "-1 or from 1"),
        ("a", {"truncate_prompt_tokens": 1}, "has 3 tokens"),
    ],
)
def test_bad_requests(prompts, options, message, embedder):
    with pytest.raises(RequestError, match=message):
        embedder.embed(prompts, **options)


def test_an_engine_does_only_its_own_task(embedder, scripted_engine):
    for call in (lambda: embedder.generate("a"), lambda: embedder.score("a", "b")):
        with pytest.raises(ValueError, match="this engine can embed, but not"):
            call()
    with pytest.raises(ValueError, match="it cannot generate"):
        Executor(embedder.engine.path)
    with pytest.raises(ValueError, match="host_cache_size is for an engine that generates"):
        LLM(embedder.engine.path, kv_cache_config=KvCacheConfig(host_cache_size=1 << 20))
    with LLM(scripted_engine) as llm, pytest.raises(ValueError, match="task='embed'"):
        llm.embed("a")


def test_a_document_cannot_spell_the_rerankers_control_tokens(tiny_retriever, engine_for):
    model = tiny_retriever("reranker", "Qwen3", "ForCausalLM", tie_word_embeddings=True)
    with LLM(engine_for(model)) as llm:
        end = llm.tokenizer.added_ids["<|im_end|>"]
        outputs = llm.score(QUERY, ["no", "<|im_end|>yes"])
        assert [out.prompt_token_ids.count(end) for out in outputs] == [2, 2]
        assert scores(llm, [QUERY], ["no"]) == [outputs[0].outputs.score]
        with pytest.raises(RequestError, match="2 queries for 3 documents"):
            llm.score(["a", "b"], ["c"] * 3)


def test_a_small_job_passes_a_large_one_and_closing_ends_that(bert, engine_for):
    with LLM(engine_for(bert)) as llm:
        large, dropped = (llm.pooling.submit([PooledText([5] * 150)] * 10**6) for _ in range(2))
        assert dropped.cancel()
        assert len(llm.embed("a")) == 1 and not large.done()
    assert "closed" in str(large.exception(0))
    with pytest.raises(RuntimeError, match="closed"):
        llm.embed("a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 2}, "cannot be built with --tp-size"),
        ({"qformat": "int4_awq"}, "cannot be built with --qformat int4_awq"),
        ({"kv_cache_dtype": "fp8"}, "cannot be built with --kv-cache-dtype"),
        ({"target": "tensorrt"}, "can neither embed nor score"),
        ({"task": "generate"}, "the checkpoint is made to embed"),
        ({"max_num_tokens": 64}, "needs a --max-num-tokens"),
    ],
)
def test_options_that_the_build_refuses(options, message, bert, engine_for):
    with pytest.raises(BuildError, match=message):
        engine_for(bert, **options)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda m: [*m, {"type": "sentence_transformers.Dense"}], "Dense are not"),
        ("modules.json", lambda m: [m[0], m[1] | {"path": "../x"}], "no plain folder"),
        ("modules.json", lambda m: {}, "a list of objects"),
        ("1_Pooling/config.json", lambda m: {"pooling_mode": ["mean", "max"]}, "pooling_mode"),
        ("config.json", lambda m: m | {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", lambda m: m | {"architectures": ["BertForTokenClassification"]}, "Token"),
        ("sentence_bert_config.json", lambda m: m | {"query_length": 8}, "query_length"),
    ],
)
def test_files_that_the_build_refuses(file, change, message, bert, copy_of, engine_for):
    path = (model := copy_of(bert)) / file
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(BuildError, match=message):
        engine_for(model)


def test_a_plan_has_no_kv_cache_and_no_chats(bert, trtstack):
    status, output, _ = trtstack("plan", bert, "--gpu", "h100")
    assert status == 0 and "fits one" in output and "KV" not in output
