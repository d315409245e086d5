"""The host's settings, as the text parameters of its config.pbtxt."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trtstack.executor.runtime_options import RuntimeOptions
from trtstack.frontend.limits import DEFAULT_QUEUE_SIZE

_STORE_VARIABLE = "TRTSTACK_KV_STORE"
_TEXTS = {"engine_dir", "scheduler_policy", "disk_cache", "kv_store", "draft_engine"}


@dataclass(frozen=True)
class Settings:
    engine_dir: str  # absolute, or from the host's version folder
    exclude_input_in_output: bool
    max_queue_size: int
    runtime: RuntimeOptions

    def parameters(self) -> dict[str, str]:
        values = dataclasses.asdict(self)
        values |= values.pop("runtime")
        if values["kv_store"] == os.environ.get(_STORE_VARIABLE):  # a secret stays there
            values["kv_store"] = None
        elif "@" in (values["kv_store"] or ""):
            raise ValueError(
                "--kv-store holds credentials, and Triton shows config.pbtxt to every client: "
                f"put the URL in {_STORE_VARIABLE} instead, both here and for Triton"
            )
        return {
            name: value if name in _TEXTS else json.dumps(value)
            for name, value in values.items()
            if value is not None
        }

    @classmethod
    def read(cls, parameters: Mapping[str, str]) -> "Settings":
        values = {name: _parse(name, text) for name, text in parameters.items()}
        values.setdefault("kv_store", os.environ.get(_STORE_VARIABLE) or None)
        engine_dir = values.pop("engine_dir", "engine")
        exclude_input = values.pop("exclude_input_in_output", False)
        queue_size = values.pop("max_queue_size", DEFAULT_QUEUE_SIZE)
        if type(queue_size) is not int or queue_size < 0:
            raise ValueError(f"max_queue_size must be a count of sequences, not {queue_size!r}")
        known = [field.name for field in dataclasses.fields(RuntimeOptions)]
        if unknown := sorted(set(values) - set(known)):
            raise ValueError(f"config.pbtxt has the unknown parameters {unknown}; it takes {known}")
        return cls(engine_dir, exclude_input, queue_size, RuntimeOptions(**values))


def _parse(name: str, text: str) -> Any:
    if name in _TEXTS:  # Triton's Python runs in the C locale, where a path is ASCII or raw bytes
        return os.fsdecode(text.encode())
    try:
        return json.loads(text.lower())
    except ValueError:
        raise ValueError(f"{name} must be a number, true or false, not {text!r}") from None
