"""An executor's settings, as the text parameters of its config.pbtxt."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trtstack.executor.runtime_options import RuntimeOptions
from trtstack.frontend.limits import DEFAULT_QUEUE_SIZE

DEFAULT_HANG_TIMEOUT = 300  # seconds

_STORE_VARIABLE = "TRTSTACK_KV_STORE"
_TEXTS = {"engine_dir", "scheduler_policy", "disk_cache", "kv_store", "draft_engine"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    engine_dir: str = "engine"  # absolute, or from the executor's version folder
    exclude_input_in_output: bool = False
    max_queue_size: int = DEFAULT_QUEUE_SIZE
    hang_timeout: int = DEFAULT_HANG_TIMEOUT
    runtime: RuntimeOptions

    def __post_init__(self) -> None:
        for name, least in (("max_queue_size", 0), ("hang_timeout", 1)):
            if type(value := getattr(self, name)) is not int or not least <= value < 1 << 31:
                raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")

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
        own = [field.name for field in dataclasses.fields(cls) if field.name != "runtime"]
        known = own + [field.name for field in dataclasses.fields(RuntimeOptions)]
        if unknown := sorted(set(values) - set(known)):
            raise ValueError(f"config.pbtxt has the unknown parameters {unknown}; it takes {known}")
        given = {name: values.pop(name) for name in own if name in values}
        return cls(**given, runtime=RuntimeOptions(**values))


def _parse(name: str, text: str) -> Any:
    if name in _TEXTS:  # in the C locale, a path is ASCII or raw bytes
        return os.fsdecode(text.encode())
    try:
        return json.loads(text.lower())
    except ValueError:
        raise ValueError(f"{name} must be a number, true or false, not {text!r}") from None
