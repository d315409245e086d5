"""Tiny cuda engines, and transformers in float32 rounded at the same points."""

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from accuracy.comparison import load_reference, round_weights
from trtstack_builder.quantize.formats import MatrixFormat

FIRST_SM_WITH_FP8 = 89
# Small limits keep an executor's start, and its memory, small on the emulator.
LIMITS = {"target": "cuda", "max_batch_size": 16, "max_num_tokens": 512}


def documented_format(qformat, columns, is_vocabulary, dtype):
    if qformat == "full_prec" or (qformat == "fp8" and is_vocabulary):
        return None
    if qformat == "fp8":
        return MatrixFormat("float8_e4m3")
    if qformat == "int8" or is_vocabulary:
        return MatrixFormat("int8")
    return MatrixFormat("int4", next(g for g in (128, 64, 32) if columns % g == 0), dtype)


def to_e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def round_rows_to_e4m3(module, inputs):
    (x,) = inputs
    scales = x.abs().amax(dim=-1, keepdim=True) / 448
    return to_e4m3(x / scales) * scales


def attend_to_e4m3(module, query, key, value, *arguments, **keywords):
    return sdpa_attention_forward(
        module, query, to_e4m3(key), to_e4m3(value), *arguments, **keywords
    )


AttentionInterface.register("e4m3_cache", attend_to_e4m3)


def rounded_reference(
    checkpoint,
    sm,
    qformat="full_prec",
    dtype="float16",
    kv_cache_dtype="auto",
    choose=documented_format,
):
    reference = load_reference(checkpoint)

    def format_for(columns, is_vocabulary):
        return choose(qformat, columns, is_vocabulary, dtype)

    for module, is_head in round_weights(reference, format_for):
        if qformat == "fp8" and sm >= FIRST_SM_WITH_FP8 and not is_head:
            module.register_forward_pre_hook(round_rows_to_e4m3)
    if kv_cache_dtype == "fp8":
        reference.set_attn_implementation("e4m3_cache")
    return reference


def smooth_reference(checkpoint, **options):
    """With the engine's weights, and with no activation, key or value rounded."""
    options["kv_cache_dtype"] = "auto"
    return rounded_reference(checkpoint, FIRST_SM_WITH_FP8 - 1, **options)
