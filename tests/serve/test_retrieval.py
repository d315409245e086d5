"""/v1/embeddings, /v1/rerank and /v1/score, on a server that also generates."""

import numpy as np
import openai
import pytest

from support.retrievers import QUERY, TEXTS, TOO_LONG, embeddings, scores
from support.server import Server
from trtstack import LLM


@pytest.fixture(scope="module")
def engines(tiny_retriever, engine_for):
    return {
        "embed": engine_for(tiny_retriever("embedder", "Bert", "mean")),
        "rank": engine_for(tiny_retriever("reranker", "Bert", "ForSequenceClassification")),
    }


@pytest.fixture(scope="module")
def server(scripted_engine, engines):
    names = [word for name in engines for word in ("--served-model-name", name)]
    with Server(scripted_engine, *engines.values(), *names) as server:
        yield server
        assert server.log() == ""


def test_embeddings_with_the_official_client(server, engines):
    with LLM(engines["embed"]) as llm, server.client() as client:
        outputs = llm.embed(TEXTS)
        ids = [out.prompt_token_ids for out in outputs]
        for fields in ({"input": TEXTS}, {"input": ids, "encoding_format": "float"}):
            reply = client.embeddings.create(model="embed", **fields)  # base64 unless told
            assert [each.embedding for each in reply.data] == [o.outputs.embedding for o in outputs]
            assert reply.usage.prompt_tokens == sum(map(len, ids))
        extra = {"truncate": True, "prompt_name": "query"}
        reply = client.embeddings.create(
            model="embed", input=TOO_LONG, dimensions=8, extra_body=extra
        )
        options = {"dimensions": 8, "truncate_prompt_tokens": -1, "prompt_name": "query"}
        assert np.array_equal([reply.data[0].embedding], embeddings(llm, TOO_LONG, **options))
        with pytest.raises(openai.BadRequestError, match="input 1: ") as refusal:
            client.embeddings.create(model="embed", input=["a", TOO_LONG])
        assert refusal.value.code == "context_length_exceeded"
    assert server.metric("prompt_tokens_total", model="embed") > 2 * sum(map(len, ids))
    assert server.complete("a", max_tokens=1)["choices"]


def test_rerank_and_score(server, engines):
    with LLM(engines["rank"]) as llm:
        expected, [of_many] = scores(llm, QUERY, TEXTS).tolist(), scores(llm, QUERY, "many")
    reply = server.http.post("/v1/score", json={"text_1": QUERY, "text_2": TEXTS}).json()
    assert [each["score"] for each in reply["data"]] == expected
    body = {"query": QUERY, "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
    assert server.http.post("/v1/rerank", json=body).json()["results"] == [
        {"index": i, "relevance_score": expected[i], "document": {"text": TEXTS[i]}}
        for i in np.argsort(expected)[::-1][:3]
    ]
    body |= {"documents": [TOO_LONG], "max_tokens_per_doc": 4, "return_documents": False}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    assert results == [{"index": 0, "relevance_score": of_many}]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("embeddings", {"input": []}, "no tokens"),
        ("embeddings", {"input": ["a"] * 2049}, "2048"),
        ("embeddings", {"input": [99999]}, "vocabulary"),
        ("embeddings", {"input": "a", "dimensions": 999}, "from 1 to 128"),
        ("embeddings", {"input": "a", "truncation_side": "left"}, "not supported"),
        ("embeddings", {"input": "a", "model": "rank"}, "cannot embed: use 'embed'"),
        ("completions", {"prompt": "a", "model": "embed"}, "cannot generate"),
        ("rerank", {"query": "a", "documents": []}, "documents"),
        ("rerank", {"query": "a", "documents": [TOO_LONG]}, "truncate_prompt_tokens"),
        ("score", {"queries": ["a", "b"], "documents": ["c"]}, "2 queries for 1"),
    ],
)
def test_refusals(route, body, message, server):
    response = server.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_an_embedder_is_served_alone(engines):
    with Server(engines["embed"]) as server:
        assert len(server.http.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]) == 5
        assert server.http.get("/health").status_code == 200
        assert server.metric("prompt_tokens_total") > 0
