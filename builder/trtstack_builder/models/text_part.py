"""The text model of a checkpoint that also holds a vision tower, in LLaVA's layout."""

import dataclasses
from collections.abc import Callable

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models.decoder import NAMING, Decoder, decoder_family
from trtstack_builder.models.family import Family

_NOTICE = "only the text model is built: the engine takes no images"
_NAMING = dataclasses.replace(
    NAMING,
    buffers=NAMING.buffers + r"|^(model\.)?(vision_tower|multi_modal_projector)\.",
    renames=(
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"^(language_model\.model|model\.language_model)\.", "model."),
    ),
    respellings=((r"^model\.", "model.language_model."),),
)


def text_part_family(
    architecture: str, model_type: str, describe: Callable[[Config], Decoder]
) -> Family:
    def with_notice(config: Config) -> Decoder:
        return dataclasses.replace(describe(config), notice=_NOTICE)

    return decoder_family(architecture, model_type, with_notice, _NAMING)
