"""The helpers that scripts around `ModelRunnerCpp` import. One process runs every rank."""

import logging
import time
from pathlib import Path
from typing import Any, TypeVar

from trtstack import __version__ as __version__
from trtstack.engine import Engine
from trtstack.llmapi import BuildConfig as BuildConfig

T = TypeVar("T")


def mpi_rank() -> int:
    return 0


def mpi_world_size() -> int:
    return 1


def mpi_barrier() -> None:
    pass


def mpi_broadcast(value: T, root: int = 0) -> T:
    return value


def supports_inflight_batching(engine_dir: str) -> bool:
    return True


def get_engine_version(engine_dir: str) -> str:
    return str(Engine.open(engine_dir).config["version"])


def str_dtype_to_torch(name: str) -> Any:
    import torch

    return getattr(torch, name)


def torch_to_numpy(tensor: Any) -> Any:
    """NumPy's files cannot hold bfloat16, so that is widened."""
    is_brain_float = tensor.dtype is str_dtype_to_torch("bfloat16")
    return (tensor.float() if is_brain_float else tensor).detach().cpu().numpy()


def get_model_path(folder: str | Path, name: str = "model") -> str:
    return str(Path(folder, f"{name}.safetensors"))


def load_state_dict(path: str | Path) -> dict[str, Any]:
    from safetensors.torch import load_file

    return load_file(path)


def decode_words_list(
    words: list[list[str]], tokenizer: Any, add_special_tokens: bool = False
) -> list[list[list[int]]]:
    """Each prompt's stop words or bad words, as token ids."""
    return [
        [
            ids
            for word in row
            if (ids := tokenizer.encode(word, add_special_tokens=add_special_tokens))
        ]
        for row in words
    ]


class _Logger(logging.Logger):
    """For a script's own messages."""

    def __init__(self) -> None:
        super().__init__("trtstack", logging.WARNING)
        self.addHandler(logging.StreamHandler())
        self.logger = self  # it stands for its module too

    def set_level(self, name: str) -> None:
        ours = {"verbose": "debug", "trace": "debug", "internal_error": "critical"}.get(name, name)
        self.setLevel(ours.upper())
        vars(self)["_cache"].clear()  # setLevel does that only for the loggers of getLogger


class _Timers:
    def __init__(self) -> None:
        self._started: dict[str, float] = {}
        self._seconds: dict[str, float] = {}

    def start(self, tag: str) -> None:
        self._started[tag] = time.perf_counter()

    def stop(self, tag: str) -> float:
        seconds = time.perf_counter() - self._started[tag]
        self._seconds[tag] = self._seconds.get(tag, 0) + seconds
        return seconds

    def elapsed_time_in_sec(self, tag: str) -> float | None:
        return self._seconds.get(tag)

    def reset(self, tag: str | None = None) -> None:
        self._seconds = {name: s for name, s in self._seconds.items() if tag not in (None, name)}


logger, timers = _Logger(), _Timers()
