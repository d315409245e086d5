"""The Hugging Face checkpoints that NVIDIA's Model Optimizer exports."""

import dataclasses
from functools import partial

import numpy as np

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.importers import coverage, packed
from trtstack_builder.importers.compressed_tensors import has_fp8_cache
from trtstack_builder.importers.scheme import Scheme, read_group_size
from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.quantize.weight import QuantizedWeight

_QFORMATS = {"FP8": "fp8", "W4A16_AWQ": "int4_awq", "W8A8_SQ_PER_CHANNEL": "int8_sq"}


def read_scheme(config: Config) -> Scheme:
    qformat = _QFORMATS[config.choice("quant_algo", _QFORMATS, "")]
    config.refuse_unless(has_zero_point=False)
    group_size = read_group_size(config) if qformat == "int4_awq" else None
    inputs = () if qformat == "int4_awq" else ("input_scale",)
    # An MLP's last matrix has no norm before it to take its scales, so it always keeps them.
    is_smoothed = qformat != "fp8" and config.get("pre_quant_scale") is not False
    return Scheme(
        "modelopt",
        qformat,
        ("weight_scale", "weight", "pre_quant_scale", *inputs),
        partial(_read, qformat, group_size),
        coverage.of_modelopt(config),
        _has_fp8_cache(config),
        group_size,
        "pre_quant_scale" if is_smoothed else None,
    )


def _has_fp8_cache(config: Config) -> bool:
    """The field and its spelling vary with the file and the release."""
    for name in ("kv_cache_quant_algo", "kv_cache_scheme"):
        if isinstance(config.get(name), str):
            return bool(config.choice(name, ["FP8"], ""))
    return has_fp8_cache(config)


def _read(qformat: str, group_size: int | None, layer: StoredLayer) -> QuantizedWeight:
    if qformat == "int4_awq":
        weight = _read_int4(layer, group_size)
    elif qformat == "fp8":
        weight = layer.eight_bit("float8_e4m3", "float8_static")
    else:
        weight = layer.eight_bit("int8", "int8_static")
    if not layer.has("pre_quant_scale"):  # the export has folded it into the norm before
        return weight
    smoothing = layer.floats("pre_quant_scale", (layer.columns,))
    return dataclasses.replace(weight, pre_quant_scale=smoothing)


def _read_int4(layer: StoredLayer, group_size: int | None) -> QuantizedWeight:
    """A byte holds two's-complement codes of rows 2i, in its low nibble, and 2i + 1."""
    pairs = layer.array("weight", ["U8"], (-(-layer.rows // 2), layer.columns)).view(np.int8)
    values = np.stack([pairs << 4, pairs], axis=1).reshape(-1, layer.columns)[: layer.rows] >> 4
    scales = layer.floats("weight_scale", (layer.rows, layer.groups(group_size)))
    return packed.weight_of(values, scales, None, 4)
