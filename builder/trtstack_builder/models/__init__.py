"""The model families. docs/adding-a-family.md says how to add one."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.errors import BuildError, Notify
from trtstack_builder.models import (
    gemma2,
    gemma3,
    gpt2,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
)
from trtstack_builder.models.family import Family

FAMILIES = (
    llama.FAMILY,
    mistral.FAMILY,
    mixtral.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    qwen3_moe.FAMILY,
    phi3.FAMILY,
    gemma2.FAMILY,
    gemma3.FAMILY,
    gemma3.FAMILY_WITH_VISION,
    gpt2.FAMILY,
)


def find_family(config: Config, notify: Notify) -> Family:
    if "pretrained_config" in config.fields:
        raise BuildError("the model is a built engine: give the checkpoint that it was built from")
    if "mapping" in config.fields and "architecture" in config.fields:
        raise BuildError(
            "the model is a checkpoint that TensorRT-LLM converted: give the Hugging Face "
            "checkpoint that it was made from"
        )
    family = next((family for family in FAMILIES if _describes(config, family)), None)
    if family is None:
        raise _unsupported(config)
    config.refuse_unless(is_causal=True, is_encoder_decoder=False)
    if config.get("auto_map"):
        notify(f"the code named in auto_map is never run: building a plain {family.architecture}")
    return family


def _describes(config: Config, family: Family) -> bool:
    """Either of the two fields may be absent, but neither may disagree."""
    matches = [
        config.get(name) == expected
        for name, expected in (
            ("architectures", [family.architecture]),
            ("model_type", family.model_type),
        )
        if config.get(name)
    ]
    return bool(matches) and all(matches)


def _unsupported(config: Config) -> BuildError:
    named = [
        f"{key} = {config.get(key)}" for key in ("architectures", "model_type") if config.get(key)
    ]
    if not named:
        return BuildError("config.json names no model: architectures and model_type are missing")
    supported = ", ".join(f"{family.architecture} ({family.model_type})" for family in FAMILIES)
    code = "; the code named in auto_map is never run" if config.get("auto_map") else ""
    return BuildError(
        f"config.json: the model with {' and '.join(named)} is not supported{code}. "
        f"Supported: {supported}"
    )
