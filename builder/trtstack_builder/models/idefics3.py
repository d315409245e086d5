"""SmolVLM and Idefics 3: a Llama behind SigLIP."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models import llama
from trtstack_builder.models.decoder import NAMING, Decoder
from trtstack_builder.models.text_part import beside_towers, text_part_family
from trtstack_builder.models.towers.siglip import read_idefics3

_NAMING = beside_towers(NAMING, "vision_model|connector", "model.text_model.")


def describe(config: Config) -> Decoder:
    text = config.section("text_config")
    text.refuse_unless(model_type="llama")
    tied = config.flag("tie_word_embeddings", False)
    return llama.describe(text.with_fields(tie_word_embeddings=tied))


FAMILY = text_part_family(
    "Idefics3ForConditionalGeneration", "idefics3", describe, _NAMING, read_idefics3
)
