"""The models `embed` and `score`."""

import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from support.retrievers import QUERY, TEXTS, TOO_LONG, embeddings, scores
from triton_server.tritonserver import export, running
from trtstack import LLM


def test_an_embedder_beside_a_reranker(tiny_retriever, engine_for, tmp_path):
    embedder = engine_for(tiny_retriever("embedder", "Bert", "mean"))
    reranker = engine_for(tiny_retriever("reranker", "Bert", "ForSequenceClassification"))
    export(reranker, tmp_path / "models", "--name", "rank")
    with (
        running(export(embedder, tmp_path / "models"), tmp_path / "log") as triton,
        grpc.InferenceServerClient(triton.grpc_address) as client,
        LLM(embedder) as embeds,
        LLM(reranker) as ranks,
    ):
        result = client.infer("embed", list(triton.inputs("embed", {"text_input": TEXTS})))
        assert np.array_equal(result.as_numpy("embedding"), embeddings(embeds, TEXTS))
        rows = {"query": [QUERY] * len(TEXTS), "text_input": TEXTS}
        result = client.infer("rank_score", list(triton.inputs("rank_score", rows)))
        assert np.array_equal(result.as_numpy("score")[:, 0], scores(ranks, QUERY, TEXTS))

        with pytest.raises(InferenceServerException, match=r"row 0: .* 160 tokens.*truncate"):
            triton.unary("embed", text_input=TOO_LONG)
        reply = triton.generate("embed", text_input=TOO_LONG, truncate=True, dimensions=4).json()
        [expected] = embeddings(embeds, TOO_LONG, truncate_prompt_tokens=-1, dimensions=4)
        assert reply["embedding"] == pytest.approx(expected) and reply["num_input_tokens"] == 160
    assert triton.process.returncode == 0 and "Traceback" not in triton.log.read_text()
