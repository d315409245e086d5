"""A request's LoRA adapter, and the caches for those. Fields are in TensorRT-LLM's order."""

import operator
import os
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from trtstack import _executor
from trtstack.adapters import AdapterReader, folder_task
from trtstack.executor.options import Options, foreign


@dataclass(eq=False)
class LoraConfig(Options):
    """With neither `weights` nor `path`, the task must still be cached."""

    task_id: int
    weights: Any = field(default=None, repr=False)  # [modules, values], of NumPy or PyTorch
    config: Any = field(default=None, repr=False)  # [modules, 3 or 4]

    # Not in TensorRT-LLM: a PEFT folder, which is read once the request's turn is near.
    _: KW_ONLY
    path: str | os.PathLike[str] | None = None

    def _check(self, name: str, value: Any) -> None:
        if name == "task_id" and not 0 <= operator.index(value) < 1 << 64:
            raise ValueError(f"LoraConfig.task_id must be from 0 to 2^64 - 1, not {value}")

    def _for_engine(self, reader: AdapterReader) -> dict[str, Any]:
        if (self.weights is None) != (self.config is None):
            raise ValueError("a LoRA adapter's weights and config must be given together")
        if self.path is not None and self.weights is not None:
            raise ValueError("give a LoRA adapter's weights or its path, not both")
        if self.path is not None:
            return {"task": folder_task(self.path)}
        if self.weights is None:
            return {"task": str(self.task_id)}
        matrices = reader.from_tensors(self.task_id, self.weights, self.config)
        return {"task": str(self.task_id), "weights": _executor.Adapter(matrices)}


@dataclass
class PeftCacheConfig(Options):
    """With neither size for the device, the first adapter takes memory that the KV cache left."""

    num_host_module_layer: int = foreign(0)
    num_device_module_layer: int = foreign(0)
    optimal_adapter_size: int = foreign(8)
    max_adapter_size: int = foreign(64)
    num_put_workers: int = foreign(1)
    num_ensure_workers: int = foreign(1)
    num_copy_streams: int = foreign(1)
    max_pages_per_block_host: int = foreign(24)
    max_pages_per_block_device: int = foreign(8)
    device_cache_percent: float | None = None  # a fraction of what is free after loading
    host_cache_size: int | None = None  # bytes; None: 1 GiB
    lora_prefetch_dir: str | None = foreign(None)

    # Not in TensorRT-LLM: bytes on each rank.
    _: KW_ONLY
    device_cache_size: int | None = None
