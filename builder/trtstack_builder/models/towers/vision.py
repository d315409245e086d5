"""What a family says of its vision tower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.graph.parameter import Parameter
from trtstack_builder.models.network import ImageUse
from trtstack_builder.models.towers.network import CHANNELS, TowerNetwork

_LAST_FILTER = 5  # of Pillow's


class Tower(NamedTuple):
    features: Sequence[ir.Value]  # for the embeddings, and then for each deep layer
    table_kind: Literal["grid", "axes"]  # see cpp/runtime/engine/tower.h
    table_side: int
    table: Parameter


@dataclass(frozen=True)
class Vision:
    naming: Naming
    define: Callable[[TowerNetwork], Tower]
    patch_size: int
    merge_size: int
    max_tokens: int  # that the tower makes at once
    token: int  # that the decoder takes an image's tokens to be
    processor: Config  # with the family's defaults filled in
    layout: dict[str, Any]  # the family's part of `images` in config.json
    use: ImageUse = field(default_factory=ImageUse)
    notice: str | None = None

    def pixel_fields(self) -> dict[str, list[float]]:
        """What the processor does to a byte, as a scale and an offset for each channel."""
        processor, mean, deviation = self.processor, np.zeros(CHANNELS), np.ones(CHANNELS)
        rescales = processor.flag("do_rescale", True)
        scale = processor.positive("rescale_factor", 1 / 255) if rescales else 1
        if processor.flag("do_normalize", True):
            mean = np.array(processor.positives("image_mean", CHANNELS))
            deviation = np.array(processor.positives("image_std", CHANNELS))
        return {
            "pixel_scales": (scale / deviation).tolist(),
            "pixel_offsets": (-mean / deviation).tolist(),
        }

    def settings(self) -> dict[str, Any]:
        """`images` in config.json."""
        self.processor.refuse_unless(do_resize=True, do_center_crop=False)
        resample = self.processor.size("resample", least=0, most=_LAST_FILTER)
        return {"token_size": self.patch_size * self.merge_size, "resample": resample} | self.layout


# From config.json, the image processor's settings, and --max-image-tokens.
ReadVision = Callable[[Config, Config, int | None], Vision]


def only_modules(modules: str, *renames: tuple[str, str], but: str = "position_ids$") -> Naming:
    """The naming of a tower: all tensors but those of its `modules` are left to the decoder."""
    others = rf"^(?!(model\.)?({modules})\.)"
    return Naming("", f"{others}|{but}", ((r"^model\.", ""), *renames))


def token_id(config: Config, name: str, default: int) -> int:
    """Older configs call it an index."""
    return config.size(f"{name}_id", config.get(f"{name}_index", default), least=0)


def axial_theta(config: Config, default: float) -> float:
    rope = config.section("rope_parameters")
    rope.choice("rope_type", ("axial", "default"), "axial")
    return rope.positive("rope_theta", default)
