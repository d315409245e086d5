"""The model families. docs/internals/adding-a-family.md says how to add one."""

import importlib
import pkgutil

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.errors import BuildError, Notify
from trtstack_builder.models.family import Family

# Each Family that a file of this package defines.
FAMILIES = tuple(
    value
    for module in pkgutil.iter_modules(__path__)
    for value in vars(importlib.import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, Family)
)

# The classes under which a checkpoint's own code would compute the logits.
_MODEL_CLASSES = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText")
_CLASS_ENDINGS = ("Model", "ForCausalLM", "ForConditionalGeneration")
# By model_type: where the publisher ships a copy of transformers' code.
_PUBLISHED_COPIES = {
    "phi3": "modeling_phi3.Phi3",
    "nemotron_h": "modeling_nemotron_h.NemotronH",
    "minimax_m2": "modeling_minimax_m2.MiniMaxM2",
    "deepseek_v3": "modeling_deepseek.DeepseekV3",
    "kimi_k2": "modeling_deepseek.DeepseekV3",
    "kimi_k25": "modeling_kimi_k25.KimiK25",
}


def find_family(config: Config, notify: Notify, *, ignore_model_code: bool = False) -> Family:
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
    if (code := _own_code(config, family)) is not None:
        if not ignore_model_code:
            raise BuildError(
                f"config.json: auto_map names the model's own code, {code}, which is never run and "
                f"may compute something else than {family.architecture} does. If it does not, make "
                "an engine with `trtstack build --ignore-model-code`"
            )
        notify(f"the code named in auto_map is never run: building a plain {family.architecture}")
    return family


def _own_code(config: Config, family: Family) -> str | None:
    """An entry of auto_map is `module.Class`, after `repository--` if the code lies elsewhere."""
    entries, copy = config.section("auto_map"), _PUBLISHED_COPIES.get(family.model_type)
    copies = [copy + ending for ending in _CLASS_ENDINGS] if copy else []
    named = [str(entries.get(name)) for name in _MODEL_CLASSES if entries.get(name)]
    return next((code for code in named if code.rpartition("--")[2] not in copies), None)


def _describes(config: Config, family: Family) -> bool:
    """Either of the two fields may be absent, but neither may disagree."""
    matches = [
        str(config.get(name)).lower() == str(expected).lower()  # as in LLaMAForCausalLM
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
