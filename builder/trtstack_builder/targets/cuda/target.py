"""The cuda target: 16-bit activations and tensor-core products. Building needs no GPU."""

import dataclasses
import math
from typing import cast

import numpy as np

from trtstack_builder.errors import BuildError
from trtstack_builder.limits import MAX_GPU_EXPERTS, MAX_GPU_EXPERTS_PER_TOKEN
from trtstack_builder.models.network import Dimensions, LatentSizes
from trtstack_builder.options import BuildOptions
from trtstack_builder.quantize.formats import (
    BLOCK_QFORMATS,
    MatrixFormat,
    Role,
    block_format,
    narrowed,
)
from trtstack_builder.quantize.weight import (
    FOUR_BIT_ELEMENTS,
    FP4_GROUP_SIZES,
    TABLE_ELEMENTS,
    ElementType,
    PackedWeight,
    QuantizedWeight,
)
from trtstack_builder.targets.cuda import packing
from trtstack_builder.targets.target import NARROW_KV_CACHES, Precision

_HEAD_SIZES = (64, 96, 128, 256, 512)
_CAPPED_HEAD_SIZES = (128, 256)
_HEAD_SIZES_WITH_SINKS = (64,)
_LATENT_SHAPES = ((576, 512), (512, 512), (320, 256))  # a cached row, and its part that is a value
_INDEXER_SHAPES = (16, 32, 48, 64), (128,)  # the numbers of heads, and their sizes
_MOST_LATENT_ROTATED = 128
_STATE_KEY_SIZE = 128
_ROTATED_MULTIPLE = 8
_VOCABULARY_MULTIPLE = 64
_ROUTER_MULTIPLE = 16
_FP4_INPUTS_MULTIPLE = 128


class CudaTarget:
    name = "cuda"
    max_batch_size = 2048
    max_num_tokens = 8192
    transforms_expert_inputs = False

    def __init__(self, options: BuildOptions, dims: Dimensions) -> None:
        if options.dtype == "float32":
            raise BuildError(
                f"--dtype float32 is not supported on the {self.name} target: "
                "use float16 or bfloat16"
            )
        if options.kv_cache_dtype == "int8":
            raise BuildError(
                f"--kv-cache-dtype int8 is not supported on the {self.name} target: use fp8"
            )
        if (misfit := _first_misfit(dims)) is not None:
            what, value, limit = misfit
            raise BuildError(
                f"the model's {what} is {value}, but the {self.name} target {limit}: "
                "use --target cpu"
            )
        if options.fp8_expert_inputs and not dims.num_experts:
            raise BuildError("--fp8-expert-inputs is for a mixture of experts")
        if options.fp4_inputs and dims.hidden_size % _FP4_INPUTS_MULTIPLE:
            raise BuildError(
                f"--fp4-inputs needs a hidden size that is a multiple of {_FP4_INPUTS_MULTIPLE}, "
                f"and the model's is {dims.hidden_size}"
            )
        self._options = options
        self._narrowed_float32 = "bfloat16" if dims.overflows_float16 else "float16"

    def precision(self, checkpoint_dtype: str) -> Precision:
        name = checkpoint_dtype if self._options.dtype == "auto" else self._options.dtype
        dtype = cast(ElementType, self._narrowed_float32 if name == "float32" else name)
        kv_cache = NARROW_KV_CACHES.get(self._options.kv_cache_dtype, dtype)
        return Precision(dtype, values=dtype, kv_cache=kv_cache)

    def choose_format(self, dtype: ElementType, role: Role, columns: int) -> MatrixFormat:
        qformat = self._options.stored_format
        if role in ("positions", "grouped"):
            return MatrixFormat(dtype)
        if role == "vocabulary" and self._options.fp8_head:
            return MatrixFormat(
                "float8_e4m3", activations="float8_rows", row_multiple=_VOCABULARY_MULTIPLE
            )
        if role == "router":
            return MatrixFormat(dtype, row_multiple=_ROUTER_MULTIPLE)
        if role == "expert" and self._options.fp8_expert_inputs and qformat in ("fp8", "full_prec"):
            return MatrixFormat(
                "float8_e4m3" if qformat == "fp8" else dtype, activations="float8_blocks"
            )
        if role == "expert" and qformat == "fp8":
            return MatrixFormat("float8_e4m3")
        if role == "linear" and qformat == "fp8":
            return MatrixFormat("float8_e4m3", activations="float8_rows")
        if role != "vocabulary" and qformat == "int4":
            largest = max(size for size in packing.GROUP_SIZES if columns % size == 0)
            return MatrixFormat("int4", self._options.awq_block_size or largest, scale_dtype=dtype)
        if role != "vocabulary" and qformat in BLOCK_QFORMATS:
            chosen = block_format(qformat, columns, self._options.awq_block_size)
            if self._has_fp4_inputs(chosen.element, role):
                return dataclasses.replace(chosen, activations="float4_blocks")
            if qformat == "fp8_block":
                return dataclasses.replace(chosen, activations="float8_blocks")
            return dataclasses.replace(chosen, scale_dtype=dtype) if qformat == "lut4" else chosen
        element: ElementType = "int8" if qformat in ("int8", *FOUR_BIT_ELEMENTS) else dtype
        multiple = _VOCABULARY_MULTIPLE if role == "vocabulary" else 1
        return MatrixFormat(element, row_multiple=multiple)

    def adopt(self, weight: QuantizedWeight, dtype: str, role: Role = "linear") -> QuantizedWeight:
        if self._has_fp4_inputs(weight.element, role):
            return weight.with_activations("float4_blocks")  # with the producer's scale, if any
        if weight.element in TABLE_ELEMENTS:
            return weight.with_activations("unquantized")
        if weight.element == "int4":
            weight = _regrouped(weight, dtype)
        elif _is_block_fp8(weight):
            weight = _regrouped(weight, "float32")
            rounds_inputs = weight.activations != "unquantized"
            return weight.with_activations("float8_blocks") if rounds_inputs else weight
        elif weight.group_size != weight.columns or weight.zero_points is not None:
            values = narrowed(weight.dequantize(), dtype, "values")  # no 8-bit kernel has those
            return QuantizedWeight(cast(ElementType, dtype), values)
        return weight if weight.element == "float8_e4m3" else weight.with_activations("unquantized")

    def pack(self, weight: QuantizedWeight, dtype: str, role: Role = "linear") -> PackedWeight:
        if role == "expert" and self._options.fp8_expert_inputs and weight.element != "float8_e4m3":
            raise ValueError(f"--fp8-expert-inputs needs FP8 experts, not {weight.element}")
        if role == "vocabulary" and self._options.fp8_head and weight.element != "float8_e4m3":
            raise ValueError(f"--fp8-head cannot change a head that is already {weight.element}")
        return packing.pack_weight(weight, dtype)

    def _has_fp4_inputs(self, element: ElementType, role: Role) -> bool:
        return self._options.fp4_inputs and role == "linear" and element in FP4_GROUP_SIZES


def _first_misfit(dims: Dimensions) -> tuple[str, int, str] | None:
    """A size that the kernels cannot take: its name, its value, and what they can."""
    head_sizes: tuple[int, ...] = _CAPPED_HEAD_SIZES if dims.caps_scores else _HEAD_SIZES
    condition = " with attn_logit_softcapping" if dims.caps_scores else ""
    if dims.has_sinks:
        head_sizes, condition = _HEAD_SIZES_WITH_SINKS, " with attention sinks"
    if dims.latent and (misfit := _first_latent_misfit(dims.head_size, dims.latent)):
        return misfit
    is_paged = not (dims.latent or dims.is_encoder)
    for size in (dims.head_size, dims.kv_shape(is_global=True)[1]) if is_paged else ():
        if size not in head_sizes:
            return "head size", size, f"supports {', '.join(map(str, head_sizes))}{condition}"
    if dims.recurrent and dims.recurrent.key_size not in (0, _STATE_KEY_SIZE):
        return "recurrent key size", dims.recurrent.key_size, f"supports {_STATE_KEY_SIZE}"
    recurrent_width = dims.recurrent.value_width if dims.recurrent else 0
    for what, value, most in (
        ("number of experts", dims.num_experts, MAX_GPU_EXPERTS),
        ("number of experts for a token", dims.top_k, MAX_GPU_EXPERTS_PER_TOKEN),
        ("rotary size", dims.rotated_size if dims.latent else 0, _MOST_LATENT_ROTATED),
    ):
        if value > most:
            return what, value, f"supports up to {most}"
    for what, value, multiple in (
        ("hidden size", dims.hidden_size, packing.COLUMN_MULTIPLE),
        ("expert size", dims.expert_size, packing.COLUMN_MULTIPLE),
        ("experts' input size", dims.expert_input_size, packing.COLUMN_MULTIPLE),
        ("recurrent layers' width", recurrent_width, packing.COLUMN_MULTIPLE),
        ("shared expert size", dims.shared_expert_size, packing.COLUMN_MULTIPLE),
        ("intermediate size", dims.intermediate_size, packing.COLUMN_MULTIPLE),
        ("per-layer embedding size", dims.layer_embedding_size, packing.COLUMN_MULTIPLE),
        ("rotary size", dims.rotated_size, _ROTATED_MULTIPLE),
    ):
        if value % multiple:
            return what, value, f"needs a multiple of {multiple}"
    return None


def _first_latent_misfit(row_size: int, sizes: LatentSizes) -> tuple[str, int, str] | None:
    if (row_size, sizes.value_size) not in _LATENT_SHAPES:
        shapes = ", ".join(f"{row} with values of {values}" for row, values in _LATENT_SHAPES)
        return "latent row", row_size, f"supports {shapes}"
    for what, value in sizes.widths:
        if value % packing.COLUMN_MULTIPLE:
            return what, value, f"needs a multiple of {packing.COLUMN_MULTIPLE}"
    for what, value, supported in zip(
        ("index_n_heads", "index_head_dim"), sizes.indexer or (), _INDEXER_SHAPES, strict=False
    ):
        if value not in supported:
            return what, value, f"supports {', '.join(map(str, supported))}"
    return None


def _is_block_fp8(weight: QuantizedWeight) -> bool:
    return (
        weight.element == "float8_e4m3"
        and weight.zero_points is None
        and weight.group_size != weight.columns
        and weight.group_size % min(packing.GROUP_SIZES) == 0
    )


def _regrouped(weight: QuantizedWeight, dtype: str) -> QuantizedWeight:
    """Splits large groups into ones that the kernels have, whose scales are `dtype`."""
    assert weight.scales is not None
    repeats = weight.group_size // math.gcd(weight.group_size, max(packing.GROUP_SIZES))
    scales = narrowed(weight.scales, dtype, "scales").astype(np.float32).repeat(repeats, axis=1)
    zero_points = None if weight.zero_points is None else weight.zero_points.repeat(repeats, axis=1)
    return dataclasses.replace(weight, scales=scales, zero_points=zero_points)
