"""The cpu target: float32 activations, and integer products on blocks of 32."""

import dataclasses
from typing import cast

from trtstack_builder.models.network import Dimensions
from trtstack_builder.options import BuildOptions
from trtstack_builder.quantize.formats import (
    BLOCK_QFORMATS,
    MIXED_COLUMNS,
    MatrixFormat,
    Role,
    block_format,
)
from trtstack_builder.quantize.weight import (
    FP4_GROUP_SIZES,
    ElementType,
    PackedWeight,
    QuantizedWeight,
)
from trtstack_builder.targets.cpu import packing
from trtstack_builder.targets.target import NARROW_KV_CACHES, Precision

_GROUP_SIZE = 32


class CpuTarget:
    name = "cpu"
    max_batch_size = 64
    max_num_tokens = 256
    transforms_expert_inputs = True

    def __init__(self, options: BuildOptions, dims: Dimensions) -> None:
        self._options = options
        self._is_encoder = dims.is_encoder

    def precision(self, checkpoint_dtype: str) -> Precision:
        asked = self._options.dtype
        dtype = cast(ElementType, checkpoint_dtype if asked == "auto" else asked)
        # Beside quantized weights, a float32 cache that nobody asked for would only cost memory.
        is_quantized = self._options.qformat != "full_prec"
        narrow = dtype == "float32" and asked == "auto" and is_quantized
        kv_cache = NARROW_KV_CACHES.get(
            self._options.kv_cache_dtype, "float16" if narrow else dtype
        )
        is_free = is_quantized and asked == self._options.kv_cache_dtype == "auto"
        return Precision(dtype, values="float32", kv_cache=kv_cache, prefers_int16_cache=is_free)

    def choose_format(self, dtype: ElementType, role: Role, columns: int) -> MatrixFormat:
        qformat = self._options.stored_format
        if qformat == "full_prec" or role in ("positions", "router", "grouped"):
            return MatrixFormat(dtype)
        if qformat == "fp8" and role != "vocabulary":
            return MatrixFormat("float8_e4m3")
        # An encoder waits on arithmetic, never on memory, and scales for blocks cost a quarter.
        is_mixed = self._is_encoder and qformat == "int8" and role == "linear"
        if is_mixed and columns % MIXED_COLUMNS == 0:
            return MatrixFormat("int8", activations="int8_mixed")
        if columns % _GROUP_SIZE:
            caveat = (
                f"groups of {_GROUP_SIZE} do not divide {columns} columns, "
                "so these are stored as int8 with one scale a row"
            )
            return MatrixFormat("int8", activations="int8_blocks", caveat=caveat)
        if qformat in BLOCK_QFORMATS and role != "vocabulary":
            chosen = block_format(qformat, columns, self._options.awq_block_size)
            is_float = qformat == "fp8_block"
            return chosen if is_float else dataclasses.replace(chosen, activations="int8_blocks")
        if qformat == "int4" and role != "vocabulary":
            group_size = self._options.awq_block_size or _GROUP_SIZE
            return MatrixFormat("int4", group_size, "float16", "int8_blocks")
        return MatrixFormat("int8", _GROUP_SIZE, "float16", "int8_blocks")

    def adopt(self, weight: QuantizedWeight, dtype: str, role: Role = "linear") -> QuantizedWeight:
        if weight.element not in packing.BLOCK_ELEMENTS:
            return weight.with_activations("unquantized")
        is_grouped = weight.group_size != weight.columns
        if weight.scales is not None and is_grouped and weight.element not in FP4_GROUP_SIZES:
            halves, row_scales = packing.factor_scales(weight.scales)
            weight = dataclasses.replace(weight, scales=halves * row_scales[:, None])
        return weight.with_activations("int8_blocks")

    def pack(self, weight: QuantizedWeight, dtype: str, role: Role = "linear") -> PackedWeight:
        # A router's inputs stay in float32, since rounding them could tip a choice of experts.
        is_plain = dtype == weight.element == "bfloat16" and weight.scales is None
        if (
            is_plain
            and role not in ("router", "grouped")
            and weight.columns % packing.BLOCK_COLUMNS == 0
        ):
            return packing.pack_pairs(weight)
        return packing.pack_weight(weight, dtype)
