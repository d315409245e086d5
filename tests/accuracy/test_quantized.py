"""Each quantized format, against transformers with the same rounding of weights and inputs."""

import numpy as np
import pytest
import torch
from transformers.pytorch_utils import Conv1D

from accuracy.comparison import (
    context_logits,
    documented_column_costs,
    load_reference,
    random_ids,
    reference_logits,
    row_errors,
)
from api.executor_helpers import open_executor
from trtstack_builder.quantize.formats import WeightFormat
from trtstack_builder.quantize.rounding import round_rows
from trtstack_builder.quantize.weight import QuantizedWeight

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
        return WeightFormat("float8_e4m3")
    if columns % 32:
        return WeightFormat("int8")
    return WeightFormat("int8" if is_vocabulary else qformat, 32, "float16")


def round_to_int8_blocks(module, inputs):
    (x,) = inputs
    blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    step = blocks.abs().amax(dim=-1, keepdim=True) / 127
    return ((blocks / step).round() * step).flatten(-2)[..., : x.shape[-1]]


def quantize_in_place(reference, qformat):
    costs = documented_column_costs(reference)
    vocabulary = [reference.get_input_embeddings(), reference.get_output_embeddings()]
    linears = [m for m in reference.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    for module in {id(m.weight): m for m in linears + vocabulary}.values():
        matrix = module.weight.detach().numpy()
        matrix = matrix.T if isinstance(module, Conv1D) else matrix
        fmt = documented_format(qformat, matrix.shape[1], module in vocabulary)
        rounded = round_rows(matrix.copy(), fmt, costs.get(module))
        matrix[:] = QuantizedWeight(fmt.element, *rounded).dequantize()
    for module in linears:
        if qformat != "fp8" or module in vocabulary:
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
