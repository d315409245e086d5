"""Tells whether an adapter was trained on the model that an engine was built from."""

import os
import re
from pathlib import Path
from typing import Any

from trtstack_machine.file_hashes import sha256_of
from trtstack_machine.peft import CONFIG, AdapterError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_IN_THE_HUBS_CACHE = re.compile(r".*/models--(?:([^/]*?)--)?([^/]*)/snapshots/[^/]*/?")
# Rounding leaves a model the same. AWQ is not here: it rescales channels, and records nothing.
_ROUNDINGS = re.compile(
    r"([-._](unsloth|bnb|gptq|[48]bit|int[48]|w\d+a\d+|fp\d+|bf16|(nv|mx)fp4))+$"
)


def check_base(adapter: dict[str, Any], engine: dict[str, Any]) -> None:
    """Two folders are compared by their weights, and two hub models by name.

    Of any others, such as a folder of the machine that trained it, only the shapes can tell.
    """
    source, theirs = engine["source"], adapter.get("base_model_name_or_path")
    if not isinstance(theirs, str) or theirs == source["model"] or source.get("random_weights"):
        return
    ours, theirs = _as_hub_name(source["model"]), _as_hub_name(theirs)
    has_our_name = _model_of(theirs) == _model_of(ours)
    weights = set(source.get("sha256", {}).get("weights", {}).values())
    if os.path.isdir(theirs):  # noqa: PTH112  # this one never raises
        files = list(Path(theirs).glob("*.safetensors"))
        if not (weights and files) or weights <= set(map(sha256_of, files)):
            return
        if has_our_name and "quant_method" in engine["pretrained_config"]["quantization"]:
            return
    elif has_our_name or not (_HUB_NAME.fullmatch(theirs) and _HUB_NAME.fullmatch(ours)):
        return
    raise AdapterError(
        f"it is for another base: {theirs}, and the engine is of {ours}. If it is meant for that "
        f"too, say so in base_model_name_or_path of its {CONFIG}"
    )


def _as_hub_name(name: str) -> str:
    cached = _IN_THE_HUBS_CACHE.fullmatch(name)
    return "/".join(filter(None, cached.groups())) if cached else name


def _model_of(name: str) -> str:
    """Whoever has published it, and however it is rounded."""
    return _ROUNDINGS.sub("", Path(name).name.lower()).removeprefix("meta-")
