"""The engine's inputs and outputs, and their sizes. cpp/backends/tensorrt binds them by name."""

from dataclasses import dataclass

from trtstack_builder import graph as g
from trtstack_builder.models.network import Dimensions
from trtstack_builder.quantize.formats import NUMPY_TYPES
from trtstack_builder.targets.engine_file import Json
from trtstack_builder.targets.target import Precision
from trtstack_builder.targets.tensorrt.onnx_graph import Shape

# What every attention reads, after its qkv and its cache. Only the length of a count matters.
STEP_INPUTS = {
    "work_list": "work_list_words",
    "block_tables": "block_table_words",
    "decode_count": "decodes_plus_one",
    "prefill_count": "prefill_items_plus_one",
}

_BLOCKS = "blocks"
_MIN_OUTPUTS = 64  # the runner's, however small the batch limit
_MAX_VOLUME = 2**31 - 1
_MAX_METADATA_WORDS = 2**28

Range = tuple[int, int, int]  # least, the one that TensorRT tunes for, most


def cache_input(layer: int) -> str:
    return f"cache.{layer}"


def cache_output(layer: int) -> str:
    return f"updated_cache.{layer}"


@dataclass(frozen=True)
class Interface:
    dims: Dimensions
    precision: Precision
    limits: Json  # config.json's build_config

    @property
    def cache_shape(self) -> Shape:
        return [_BLOCKS, self._block_words]

    @property
    def max_kv_blocks(self) -> int:
        """Not counting the null block."""
        return _MAX_VOLUME // self._block_words - 1

    def inputs(self) -> dict[str, Shape]:
        """All are int32."""
        rows = {g.INPUT_IDS: g.TOKENS, g.POSITIONS: g.TOKENS, g.OUTPUT_ROWS: g.OUTPUTS}
        caches = {cache_input(layer): self.cache_shape for layer in range(self.dims.num_layers)}
        return {name: [length] for name, length in (rows | STEP_INPUTS).items()} | caches

    def profiles(self) -> dict[str, dict[str, Range]]:
        """The range of each named dimension. The runner knows the profiles by their order."""
        tokens, sequences = self.limits["max_num_tokens"], self.limits["max_batch_size"]
        decodes = min(tokens, sequences)
        shared = {
            _BLOCKS: _range(1, 16, self.max_kv_blocks + 1),
            "work_list_words": _range(1, 1024, _MAX_METADATA_WORDS),
            "block_table_words": _range(1, 1024, _MAX_METADATA_WORDS),
        }
        prefill = {
            g.TOKENS: _range(1, 2048, tokens),
            g.OUTPUTS: _range(1, 8, min(tokens, max(sequences, _MIN_OUTPUTS))),
            "decodes_plus_one": _range(1, 1, decodes + 1),
            "prefill_items_plus_one": _range(1, 2, tokens + 1),
        }
        decode = {
            g.TOKENS: _range(1, 16, decodes),
            g.OUTPUTS: _range(1, 16, decodes),
            "decodes_plus_one": _range(2, 17, decodes + 1),
            "prefill_items_plus_one": (1, 1, 1),
        }
        return {"prefill": prefill | shared, "decode": decode | shared}

    @property
    def _block_words(self) -> int:
        per_token = 2 * self.dims.num_kv_heads * self.dims.head_size
        element_bytes = NUMPY_TYPES[self.precision.kv_cache].itemsize
        return int(self.limits["tokens_per_block"]) * per_token * element_bytes // 4


def _range(least: int, usual: int, most: int) -> Range:
    return least, min(usual, most), most
