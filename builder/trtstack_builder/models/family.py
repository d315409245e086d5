"""What a model family provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.errors import BuildError
from trtstack_builder.models.network import Dimensions, Network
from trtstack_builder.models.towers.vision import ReadVision

if TYPE_CHECKING:
    from trtstack_builder.models.decoder import Decoder


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    naming: Naming
    # The build's max_seq_len lowers `max_positions` where the arithmetic depends on it.
    read_dimensions: Callable[[Config, int | None], Dimensions]
    define: Callable[[Network, Config], ir.Value]  # emits the operations; returns the logits
    describe: "Callable[[Config], Decoder] | None" = None  # its layers, where it has such
    vision: ReadVision | None = None


def quotient(whole_name: str, whole: int, parts_name: str, parts: int) -> int:
    """The ratio of two of the config's sizes, which must be a whole number."""
    if whole % parts:
        raise BuildError(
            f"config.json: {whole_name} = {whole} is not a multiple of {parts_name} = {parts}"
        )
    return whole // parts
