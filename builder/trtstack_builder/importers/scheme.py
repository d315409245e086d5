"""What a checkpoint's config says about its quantization."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.errors import BuildError, Notify
from trtstack_builder.importers.coverage import Coverage
from trtstack_builder.importers.stored_layer import GROUP_MULTIPLE, StoredLayer
from trtstack_builder.options import BuildOptions
from trtstack_builder.quantize.formats import Role
from trtstack_builder.quantize.weight import ElementType, QuantizedWeight

Reader = Callable[[StoredLayer], QuantizedWeight]

_LARGEST_GROUP = 128
_ELEMENTS: dict[str, ElementType] = {
    "int4": "int4",
    "int8": "int8",
    "fp8": "float8_e4m3",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}


@dataclass(frozen=True)
class Scheme:
    method: str  # the checkpoint's quant_method
    qformat: str  # our name for it
    # A quantized layer's tensors, named within the layer. A plain one has only `weight`.
    tensors: tuple[str, ...]
    read: Reader
    covers: Coverage
    has_fp8_cache: bool = False  # whether it is calibrated for one
    group_size: int | None = None
    input_transform: str | None = None  # what is done to a layer's inputs first, such as act-order
    # Sees all quantized layers, and gives what replaces `read` if they contradict the config.
    reader_for: Callable[[Sequence[StoredLayer], Notify], Reader] | None = None
    expert_qformat: str | None = None  # where the routed experts have another
    has_zero_points: bool = False  # by the config; a layer whose are all zero drops them

    def qformat_of(self, role: Role) -> str:
        return self.expert_qformat if role == "expert" and self.expert_qformat else self.qformat

    def element_of(self, role: Role) -> ElementType:
        return _ELEMENTS[self.qformat_of(role).partition("_")[0]]

    def says_quantized(self, matrix: str, naming: Naming) -> bool | None:
        """From the config alone, which may leave it open."""
        answers = set(map(self.covers, naming.spellings(matrix.removesuffix(".weight"))))
        return False if False in answers else None if None in answers else True

    def options_like(self, options: BuildOptions, role: Role) -> BuildOptions:
        """Those under which we would store a matrix as the checkpoint does."""
        qformat = self.qformat_of(role)
        size = self.group_size if qformat.startswith("int4") else None
        size = size and math.gcd(size, _LARGEST_GROUP)
        return dataclasses.replace(options, qformat=qformat, awq_block_size=size)

    def resolve(self, options: BuildOptions) -> BuildOptions:
        """Refuses options that contradict the checkpoint, and fills in those that it decides."""
        if options.awq_block_size:
            raise BuildError(
                "--awq-block-size cannot change a checkpoint that is already quantized"
            )
        element = self.qformat.partition("_")[0]
        if options.qformat != "full_prec" and options.qformat.partition("_")[0] != element:
            raise BuildError(
                f"--qformat {options.qformat} conflicts with the checkpoint, which is already "
                f"{self.qformat} ({self.method}): leave the flag out, or give the unquantized model"
            )
        if self.has_fp8_cache and options.kv_cache_dtype == "auto" and options.dtype != "float32":
            return dataclasses.replace(options, kv_cache_dtype="fp8")
        return options


def read_group_size(config: Config) -> int | None:
    """None stands for one group a row."""
    if config.get("group_size") == -1:
        return None
    size = config.size("group_size", 128)
    if size % GROUP_MULTIPLE:
        raise config.error(
            "group_size", f"is not supported: it must be a multiple of {GROUP_MULTIPLE}"
        )
    return size
