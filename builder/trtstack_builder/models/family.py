"""What a model family provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.errors import BuildError
from trtstack_builder.models.network import Dimensions, Network

MAX_LAYERS = 1024  # far above any published model; a mistyped depth should fail, not hang


class DimensionReader(Protocol):
    def __call__(self, config: Config, max_seq_len: int | None = None) -> Dimensions:
        """The build's limit lowers `max_positions` where the model's arithmetic depends on it."""


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    naming: Naming
    read_dimensions: DimensionReader
    define: Callable[[Network, Config], ir.Value]  # emits the operations; returns the logits


def quotient(whole_name: str, whole: int, parts_name: str, parts: int) -> int:
    """The ratio of two of the config's sizes, which must be a whole number."""
    if whole % parts:
        raise BuildError(
            f"config.json: {whole_name} = {whole} is not a multiple of {parts_name} = {parts}"
        )
    return whole // parts
