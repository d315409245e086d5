"""The cpu target: float32 activations, and integer products on blocks of 32."""

from typing import cast

from trtstack_builder.errors import BuildError
from trtstack_builder.models.network import Dimensions
from trtstack_builder.options import BuildOptions
from trtstack_builder.quantize.formats import Role, WeightFormat
from trtstack_builder.quantize.weight import ElementType, PackedWeight, QuantizedWeight
from trtstack_builder.targets import cpu_packing
from trtstack_builder.targets.target import Precision

_GROUP_SIZE = 32


class CpuTarget:
    name = "cpu"
    max_batch_size = 64
    max_num_tokens = 512

    def __init__(self, options: BuildOptions, dims: Dimensions) -> None:
        if options.kv_cache_dtype != "auto":
            raise BuildError(
                f"--kv-cache-dtype {options.kv_cache_dtype} is not supported on the cpu target"
            )
        self._options = options

    def precision(self, checkpoint_dtype: str) -> Precision:
        asked = self._options.dtype
        dtype = cast(ElementType, checkpoint_dtype if asked == "auto" else asked)
        # Beside quantized weights, a float32 cache that nobody asked for would only cost memory.
        narrow = dtype == "float32" and asked == "auto" and self._options.qformat != "full_prec"
        return Precision(dtype, values="float32", kv_cache="float16" if narrow else dtype)

    def choose_format(self, dtype: ElementType, role: Role, columns: int) -> WeightFormat:
        qformat = self._options.qformat
        if qformat == "full_prec" or role == "positions":
            return WeightFormat(dtype)
        if qformat == "fp8":
            return WeightFormat("float8_e4m3")
        if columns % _GROUP_SIZE:
            caveat = (
                f"groups of {_GROUP_SIZE} do not divide {columns} columns, "
                "so these are stored as int8 with one scale a row"
            )
            return WeightFormat("int8", activations="int8_blocks", caveat=caveat)
        element: ElementType = "int4" if qformat == "int4" and role == "linear" else "int8"
        return WeightFormat(element, _GROUP_SIZE, "float16", "int8_blocks")

    def pack(self, weight: QuantizedWeight, dtype: str) -> PackedWeight:
        return cpu_packing.pack_weight(weight, dtype)
