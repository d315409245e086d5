"""Each quantized format, against transformers with the same rounding of weights and inputs."""

from functools import partial

import numpy as np
import pytest
import torch

from accuracy.comparison import (
    context_logits,
    load_reference,
    random_ids,
    reference_logits,
    round_weights,
    row_errors,
)
from api.executor_helpers import open_executor
from trtstack_builder.quantize.formats import MatrixFormat

IDS = random_ids(100)
MODELS = {
    "tied": ("llama", {}),
    "untied, biases": (
        "llama",
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
    ),
    "awkward widths": ("llama", {"intermediate_size": 101, "vocab_size": 307}),
    "gpt2": ("gpt2", {}),
}


def documented_format(qformat, columns, is_vocabulary):
    if qformat == "fp8" and not is_vocabulary:
        return MatrixFormat("float8_e4m3")
    if columns % 32:
        return MatrixFormat("int8")
    return MatrixFormat("int8" if is_vocabulary else qformat, 32, "float16")


def round_to_int8_blocks(module, inputs):
    (x,) = inputs
    blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    step = blocks.abs().amax(dim=-1, keepdim=True) / 127
    return ((blocks / step).round() * step).flatten(-2)[..., : x.shape[-1]]


def quantize_in_place(reference, qformat):
    for module, is_head in round_weights(reference, partial(documented_format, qformat)):
        if qformat != "fp8" or is_head:
            module.register_forward_pre_hook(round_to_int8_blocks)


@pytest.mark.parametrize("qformat", ["fp8", "int8", "int4"])
@pytest.mark.parametrize("model", MODELS)
def test_engine_matches_the_dequantized_model(model, qformat, tiny_checkpoint, engine_for):
    family, settings = MODELS[model]
    checkpoint = tiny_checkpoint(family, **settings)
    reference = load_reference(checkpoint)
    quantize_in_place(reference, qformat)
    with open_executor(engine_for(checkpoint, qformat=qformat, dtype="float32")) as executor:

        def worst_error(ids):
            actual = context_logits(executor, ids)
            return row_errors(actual, reference_logits(reference, ids)).max()

        # An input on the edge between two int8 codes may round either way, and all that follows
        # then differs by the noise of that rounding. Most short prompts meet no such edge.
        assert np.median([worst_error(IDS[i : i + 2]) for i in range(0, 30, 2)]) < 1e-5
        assert worst_error(IDS) < (2e-3 if qformat == "fp8" else 0.05)
