"""LoRA adapters as models of the server, and vLLM's routes that load and unload them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from trtstack.llm import LoRARequest
from trtstack.serve.errors import ApiError
from trtstack.serve.models import Models, ServedModel
from trtstack.serve.openai.protocol import ModelRequest

_MOST_ADAPTERS = 1 << 16  # that clients may have loaded
_FILES = ("adapter_config.json", "adapter_model.safetensors")


class UnloadAdapterRequest(ModelRequest):
    TASK: ClassVar[str | None] = "generate"

    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadAdapterRequest(UnloadAdapterRequest):
    """`model` chooses the engine."""

    lora_path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    load_inplace: bool | None = None  # whether it may replace an adapter of that name


def add_adapters(models: Models, paths: Mapping[str, str]) -> None:
    """The operator's own, for the first engine that generates."""
    for name, path in paths.items():
        try:
            base = models.find(None, "generate")
            _add(models, base, LoRARequest(name, 0, path), may_replace=False)
        except ApiError as error:
            raise ValueError(f"--lora-modules {name}: {error}") from None


def load(
    models: Models, allowed: Path | None, base: ServedModel, request: LoadAdapterRequest
) -> dict[str, Any]:
    """A relative path starts from the allowed folder. Of what lies outside, it tells nothing."""
    root = _require(allowed)
    folder = Path(os.path.realpath(root / request.lora_path))
    files = (Path(os.path.realpath(folder / name)) for name in _FILES)
    if not all(path.is_relative_to(root) for path in (folder, *files)):
        raise ApiError("lora_path is outside --allowed-lora-dir", status=403, param="lora_path")
    if len(models) >= _MOST_ADAPTERS:
        raise ApiError(f"the server has {_MOST_ADAPTERS} models: unload some", param="lora_name")
    adapter = LoRARequest(request.lora_name, 0, folder)
    return models.card(_add(models, base, adapter, may_replace=bool(request.load_inplace)))


def unload(
    models: Models, allowed: Path | None, _: ServedModel, request: UnloadAdapterRequest
) -> dict[str, Any]:
    """Its requests that have begun run to their ends."""
    _require(allowed)
    models.remove_adapter(request.lora_name)
    return {"id": request.lora_name, "object": "model", "deleted": True}


def _require(allowed: Path | None) -> Path:
    if allowed is None:
        raise ApiError(
            "adapters cannot be loaded or unloaded: start the server with --allowed-lora-dir",
            status=403,
        )
    return allowed


def _add(models: Models, base: ServedModel, adapter: LoRARequest, may_replace: bool) -> ServedModel:
    base.llm.check_adapter(adapter)
    return models.add_adapter(base, adapter, may_replace=may_replace)
