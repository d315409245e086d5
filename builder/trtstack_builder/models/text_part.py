"""The text model of a checkpoint that also holds a vision tower, in LLaVA's layout."""

import dataclasses
from collections.abc import Callable

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.models.decoder import NAMING, Decoder, decoder_family
from trtstack_builder.models.family import Family
from trtstack_builder.models.towers.vision import ReadVision

_NOTICE = "only the text model is built: the engine takes no images"


def beside_towers(text: Naming, towers: str, prefix: str = "model.language_model.") -> Naming:
    """`towers` matches the other modules. `prefix` is how a config names the text model."""
    return dataclasses.replace(
        text,
        buffers=text.buffers + rf"|^(model\.)?({towers})\.",
        renames=(
            (r"^language_model\.lm_head\.", "lm_head."),
            (r"^(language_model\.model|model\.(language|text)_model)\.", "model."),
            *text.renames,
        ),
        respellings=((r"^model\.", prefix), *text.respellings),
    )


_NAMING = beside_towers(NAMING, "vision_tower|multi_modal_projector")


def text_part_family(
    architecture: str,
    model_type: str,
    describe: Callable[[Config], Decoder],
    naming: Naming = _NAMING,
    vision: ReadVision | None = None,
) -> Family:
    def with_notice(config: Config) -> Decoder:
        return dataclasses.replace(describe(config), notice=_NOTICE)

    family = decoder_family(architecture, model_type, with_notice, naming)
    return dataclasses.replace(family, vision=vision)
