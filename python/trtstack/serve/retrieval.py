"""/v1/embeddings in OpenAI's shape, /v1/rerank in Cohere's and Jina's, and /v1/score in vLLM's."""

import asyncio
import base64
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from trtstack.frontend.limits import MAX_POOLED_INPUTS, MAX_POOLED_TOKENS
from trtstack.frontend.workers import Workers, stop_if_abandoned
from trtstack.llm import RequestError
from trtstack.llm.pooled_texts import cut_text
from trtstack.llm.pooling import PoolingOptions, pairs_of
from trtstack.serve.errors import ApiError
from trtstack.serve.models import ServedModel
from trtstack.serve.openai.preparation import require_tokenizer
from trtstack.serve.openai.protocol import INT32_MAX, Model, ModelRequest, TokenIds, not_supported
from trtstack.serve.transport.encoded import Encoded, array_in_parts, in_parts, to_json
from trtstack.serve.transport.writer import JSON, Writer

_SOME = Field(min_length=1, max_length=MAX_POOLED_INPUTS, fail_fast=True)
_Texts: TypeAlias = Annotated[list[str], _SOME]
_Positive: TypeAlias = Annotated[int, Field(ge=1, le=INT32_MAX)]
_Rows: TypeAlias = NDArray[np.float32]


class PoolingRequest(ModelRequest):
    truncate_prompt_tokens: Literal[-1] | _Positive | None = None
    truncate: bool | None = None  # as -1
    prompt_name: str | None = None
    instruction: str | None = None  # a prompt's own text

    truncation_side: Literal["right"] | None = not_supported()
    truncation_direction: Literal["right", "Right"] | None = not_supported()
    add_special_tokens: Literal[True] | None = not_supported()
    use_activation: Literal[True] | None = not_supported()
    priority: int | None = not_supported(ge=0, le=0)

    def options(self, dimensions: int | None = None) -> PoolingOptions:
        return PoolingOptions(
            truncate_prompt_tokens=self.truncate_prompt_tokens or (-1 if self.truncate else None),
            dimensions=dimensions,
            prompt_name=self.prompt_name,
            prompt=self.instruction,
        )


class EmbeddingRequest(PoolingRequest):
    TASK = "embed"

    input: _Texts | TokenIds | Annotated[list[TokenIds], _SOME] | str
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Positive | None = None

    normalize: None = not_supported()
    embed_dtype: Literal["float32"] | None = not_supported()
    endianness: Literal["native", "little"] | None = not_supported()
    input_type: None = not_supported()


class Document(Model):
    text: str


class RerankRequest(PoolingRequest):
    TASK = "score"

    query: str
    documents: Annotated[list[str | Document], _SOME]
    top_n: int | None = Field(default=None, ge=0, le=INT32_MAX)  # 0 is all
    return_documents: bool | None = None
    max_tokens_per_doc: _Positive | None = None

    rank_fields: None = not_supported()
    max_chunks_per_doc: Literal[1] | None = not_supported()


class ScoreRequest(PoolingRequest):
    TASK = "score"

    text_1: _Texts | str = Field(validation_alias=AliasChoices("text_1", "queries"))
    text_2: _Texts | str = Field(validation_alias=AliasChoices("text_2", "documents"))


class PooledReply:
    """Making one tokenizes the inputs, so that is for a preparing thread."""

    def __init__(self, model: ServedModel, inputs: Sequence[Any], options: PoolingOptions) -> None:
        assert model.llm.pooling is not None
        self._model, self._pooling, self._options = model, model.llm.pooling, options
        self._texts = []
        self.num_tokens = 0
        for text in self._pooling.prepare(inputs, options):
            stop_if_abandoned()
            self._texts.append(text)
            self.num_tokens += len(text.token_ids)
            if self.num_tokens > MAX_POOLED_TOKENS:
                raise ApiError(f"the inputs have more than {MAX_POOLED_TOKENS} tokens in all")
        self.num_values = len(self._texts) * self._pooling.pooler.width

    async def write(self, writer: Writer, workers: Workers, arrival: float) -> None:
        """Cancelling this cancels the texts that have not run."""
        try:
            result = await asyncio.wrap_future(self._pooling.submit(self._texts))
            rows = await workers.run(
                len(result), lambda: self._pooling.finish(result, self._options)
            )
        except (RuntimeError, RequestError) as error:
            raise ApiError(str(error), status=500) from None
        self._model.metrics.prompt_tokens += self.num_tokens
        self._model.metrics.request_duration.observe(time.monotonic() - arrival)
        usage = {"prompt_tokens": self.num_tokens, "total_tokens": self.num_tokens}
        fields = {"id": f"pool-{uuid.uuid4().hex}", "model": self._model.name, "usage": usage}
        size = 4 * (len(result) + self.num_tokens)
        await writer.write(JSON, in_parts(fields | self._fields(rows)), size, last=True)

    def _fields(self, rows: _Rows) -> dict[str, Any]:
        return {"object": "list", "created": int(time.time()), "data": _array(self._items(rows))}

    def _items(self, rows: _Rows) -> Iterator[dict[str, Any]]:
        raise NotImplementedError


class EmbeddingReply(PooledReply):
    def __init__(self, model: ServedModel, request: EmbeddingRequest) -> None:
        given: Any = request.input
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        super().__init__(model, [given] if is_one else given, request.options(request.dimensions))
        self._in_base64 = request.encoding_format == "base64"

    def _items(self, rows: _Rows) -> Iterator[dict[str, Any]]:
        for index, row in enumerate(rows):
            values = base64.b64encode(row.tobytes()).decode() if self._in_base64 else row.tolist()
            yield {"object": "embedding", "index": index, "embedding": values}


class ScoreReply(PooledReply):
    def __init__(self, model: ServedModel, request: ScoreRequest) -> None:
        super().__init__(model, pairs_of(request.text_1, request.text_2), request.options())

    def _items(self, rows: _Rows) -> Iterator[dict[str, Any]]:
        for index, [score] in enumerate(rows.tolist()):
            yield {"object": "score", "index": index, "score": score}


class RerankReply(PooledReply):
    def __init__(self, model: ServedModel, request: RerankRequest) -> None:
        self._request = request
        self._documents = texts = [d if isinstance(d, str) else d.text for d in request.documents]
        if most := request.max_tokens_per_doc:
            most, tokenizer = min(most, model.llm.limits.max_seq_len), require_tokenizer(model.llm)
            texts = [cut_text(tokenizer, text, most) for text in texts]
        super().__init__(model, pairs_of(request.query, texts), request.options())

    def _fields(self, rows: _Rows) -> dict[str, Any]:
        return {"results": _array(self._items(rows))}

    def _items(self, rows: _Rows) -> Iterator[dict[str, Any]]:
        for index in np.argsort(-rows[:, 0], kind="stable")[: self._request.top_n or None].tolist():
            result = {"index": index, "relevance_score": float(rows[index, 0])}
            if self._request.return_documents is not False:
                result["document"] = {"text": self._documents[index]}
            yield result


def _array(items: Iterator[dict[str, Any]]) -> Encoded:
    return Encoded(array_in_parts([to_json(item)] for item in items))
