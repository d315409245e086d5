"""The cuda target: 16-bit activations and tensor-core products. Building needs no GPU."""

from typing import cast

from trtstack_builder.errors import BuildError
from trtstack_builder.models.network import Dimensions
from trtstack_builder.options import BuildOptions
from trtstack_builder.quantize.formats import Role, WeightFormat
from trtstack_builder.quantize.weight import ElementType, PackedWeight, QuantizedWeight
from trtstack_builder.targets import cuda_packing
from trtstack_builder.targets.target import Precision

_HEAD_SIZES = (64, 96, 128, 256)
_INT4_GROUP_SIZES = (128, 64, 32)
_COLUMN_MULTIPLE = 32
_VOCABULARY_MULTIPLE = 64


class CudaTarget:
    name = "cuda"
    max_batch_size = 2048
    max_num_tokens = 8192

    def __init__(self, options: BuildOptions, dims: Dimensions) -> None:
        if options.dtype == "float32":
            raise BuildError(
                f"--dtype float32 is not supported on the {self.name} target: "
                "use float16 or bfloat16"
            )
        if dims.head_size not in _HEAD_SIZES:
            raise BuildError(
                f"the model's head size is {dims.head_size}, but the {self.name} target supports "
                f"{', '.join(map(str, _HEAD_SIZES))}: use --target cpu"
            )
        for name, width in (("hidden", dims.hidden_size), ("intermediate", dims.intermediate_size)):
            if width % _COLUMN_MULTIPLE:
                raise BuildError(
                    f"the model's {name} size is {width}, but the {self.name} target needs a "
                    f"multiple of {_COLUMN_MULTIPLE}: use --target cpu"
                )
        self._options = options

    def precision(self, checkpoint_dtype: str) -> Precision:
        name = checkpoint_dtype if self._options.dtype == "auto" else self._options.dtype
        dtype = cast(ElementType, "float16" if name == "float32" else name)
        fp8_cache = self._options.kv_cache_dtype == "fp8"
        return Precision(dtype, values=dtype, kv_cache="float8_e4m3" if fp8_cache else dtype)

    def choose_format(self, dtype: ElementType, role: Role, columns: int) -> WeightFormat:
        qformat = self._options.qformat
        if role == "positions":
            return WeightFormat(dtype)
        if role == "linear" and qformat == "fp8":
            return WeightFormat("float8_e4m3", activations="float8_rows")
        if role == "linear" and qformat == "int4":
            group_size = next(size for size in _INT4_GROUP_SIZES if columns % size == 0)
            return WeightFormat("int4", group_size, scale_dtype=dtype)
        element: ElementType = "int8" if qformat in ("int8", "int4") else dtype
        return WeightFormat(element, row_multiple=1 if role == "linear" else _VOCABULARY_MULTIPLE)

    def pack(self, weight: QuantizedWeight, dtype: str) -> PackedWeight:
        return cuda_packing.pack_weight(weight, dtype)
