"""Gives transformers the weights that a cuda engine stores, by docs/internals/layouts.md."""

import ml_dtypes
import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from accuracy.comparison import load_reference
from support.plans import operations_of, read_constant, read_plan

_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "int8": np.int8}


def _dequantized(engine, weight, dtype):
    assert not weight.keys() & {"zero_points", "permutation", "pre_quant_scale"}
    rows, columns = weight["rows"], weight["columns"]
    if weight["element"] != "int4":
        matrix = read_constant(engine, weight["data"], _TYPES[weight["element"]])
        scales = read_constant(engine, weight["scales"])[:, None] if "scales" in weight else 1
        return matrix.reshape(rows, columns).astype(np.float32) * scales
    n, k = np.ogrid[:rows, :columns]
    words = read_constant(engine, weight["data"], np.uint32).reshape(rows // 16, -1, 32, 4)
    word = words[n // 16, k // 64, n % 8 * 4 + k % 8 // 2, k % 64 // 16]
    codes = (word >> 4 * (n % 16 // 8 + k % 16 // 8 * 2 + k % 2 * 4) & 15) - 8
    scales = read_constant(engine, weight["scales"], _TYPES[dtype]).reshape(rows // 16, -1, 8, 2)
    return codes * scales[n // 16, k // weight["group_size"], n % 8, n % 16 // 8].astype(np.float32)


def _products(model):
    """For each product of a plan but the head, the modules that it fuses."""
    for block in getattr(model, "h", []):
        parts = (block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj)
        yield from ([part] for part in parts)
    for block in getattr(model, "layers", []):
        attention, mlp = block.self_attn, block.mlp
        yield [attention.q_proj, attention.k_proj, attention.v_proj]
        yield from ([attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj])


def _norms(model):
    for block in getattr(model, "h", []):
        yield from (block.ln_1, block.ln_2)
    for block in getattr(model, "layers", []):
        yield from (block.input_layernorm, block.post_attention_layernorm)
    yield getattr(model, "ln_f", None) or model.norm


def reference_with_weights_of(engine, checkpoint):
    """For a Llama or a GPT-2 on one rank. Calibration has moved scales into its norms too."""
    reference, plan = load_reference(checkpoint), read_plan(engine)
    dtype = plan["values"][plan["operations"][0]["output"]]["dtype"]

    def assign(parameter, values):
        parameter.data.copy_(torch.from_numpy(np.ascontiguousarray(values)))

    for norm, op in zip(_norms(reference.base_model), operations_of(plan, "norm"), strict=True):
        assign(norm.weight, read_constant(engine, op["scale"]))
        if "bias" in op:
            assign(norm.bias, read_constant(engine, op["bias"]))
    *products, head = operations_of(plan, "linear")
    for modules, op in zip(_products(reference.base_model), products, strict=True):
        matrix = _dequantized(engine, plan["weights"][op["weight"]], dtype)
        if isinstance(modules[0], Conv1D):
            assign(modules[0].weight, matrix.T)
            assign(modules[0].bias, read_constant(engine, op["bias"]))
            continue
        ends = np.cumsum([module.out_features for module in modules])[:-1]
        parts = (matrix[::2], matrix[1::2]) if op["gated"] else np.split(matrix, ends)
        for module, part in zip(modules, parts, strict=True):
            assign(module.weight, part)
    table = reference.get_output_embeddings().weight
    assign(table, _dequantized(engine, plan["weights"][head["weight"]], dtype)[: len(table)])
    return reference
