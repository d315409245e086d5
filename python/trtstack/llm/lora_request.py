"""A request's adapter, under vLLM's and TensorRT-LLM's name."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from trtstack.executor import LoraConfig

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a PEFT folder or a hub name. Its files alone say which adapter this is."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    lora_ckpt_source: str = "hf"

    def __post_init__(self) -> None:
        if not self.lora_path:
            raise ValueError(f"the LoRARequest {self.lora_name!r} needs a lora_path")
        if self.lora_ckpt_source != "hf":
            raise ValueError("lora_ckpt_source is not supported: give an adapter as PEFT saves it")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)

    def folder(self) -> Path:
        if _HUB_NAME.fullmatch(self.path) and not Path(self.path).parent.exists():
            return _download(self.path)
        return Path(self.path).expanduser()

    def to_lora_config(self) -> LoraConfig:
        return LoraConfig(0, path=self.folder())


@functools.cache
def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import

    try:
        return Path(snapshot_download(name, allow_patterns=["adapter_*.json", "adapter_*tensors"]))
    except Exception as error:  # the hub's HTTP client, and so its errors, vary with its version
        cause = " ".join(str(error).split())
        raise ValueError(
            f"the adapter {name} is no folder, and cannot be fetched: {cause}"
        ) from None
