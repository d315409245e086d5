"""The models `embed` and `score`, which an engine that pools has in place of the others."""

from collections.abc import Sequence

import numpy as np

from trtstack.executor.pooler import PooledText
from trtstack.llm.pooling import PoolingModel, PoolingOptions
from trtstack.triton.inputs import Fields, Inputs
from trtstack.triton.requests import decoded
from trtstack.triton.responses import tensor_parts


def read_text(given: Fields, inputs: Inputs, model: PoolingModel, row: int) -> PooledText:
    fields = decoded(given)
    if fields.get("dimensions") != inputs.rows[0].get("dimensions"):
        raise ValueError("the rows of one request must have the same dimensions")
    text = (fields["query"], fields["text_input"]) if "query" in fields else fields["text_input"]
    try:
        [prepared] = model.prepare([text], _options(fields))
    except ValueError as error:
        reason = str(error).removeprefix("input 0: ")
        raise ValueError(f"row {row}: {reason.replace('_prompt_tokens=-1', '=true')}") from None
    return prepared


def pooled_tensors(
    result: bytes, texts: Sequence[PooledText], inputs: Inputs, model: PoolingModel
) -> list[bytes]:
    rows = model.finish(result, PoolingOptions(dimensions=inputs.rows[0].get("dimensions")))
    counts = np.array([[len(text.token_ids)] for text in texts], np.int32)
    return [
        part
        for output in inputs.outputs
        for part in tensor_parts(output, counts if output.name == "num_input_tokens" else rows)
    ]


def _options(fields: Fields) -> PoolingOptions:
    return PoolingOptions(
        truncate_prompt_tokens=-1 if fields.get("truncate") else None,
        dimensions=fields.get("dimensions"),
        prompt_name=fields.get("prompt_name") or None,
    )
