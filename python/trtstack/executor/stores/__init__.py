"""The clients of shared KV stores. The executor's tier threads call them; see python_store.h."""

import importlib
from typing import Protocol

_MODULES = {"mooncake": "mooncake"} | dict.fromkeys(
    ("redis", "rediss", "valkey", "valkeys"), "redis"
)


class BlockStore(Protocol):
    """Any thread may call it. ConnectionError takes the tier out of use until `touch` succeeds,
    and any other error fails only its own call."""

    def touch(self, keys: list[str]) -> list[bool]:
        """Which of the keys it has. Those count as just used."""

    def get(self, key: str, buffer: memoryview) -> object:
        """None, or the value as any buffer: `buffer` itself if it has been filled."""

    def put(self, key: str, value: memoryview) -> None: ...
    def erase(self, key: str) -> None: ...
    def close(self) -> None: ...


def open_store(url: str, ttl_s: int | None) -> BlockStore:
    """A URL may hold a password, so no message repeats it."""
    for scheme, module in _MODULES.items():
        if url.startswith(f"{scheme}://"):
            url = url.rstrip(" \t\r\n")  # a secret that is read from a file often ends in a newline
            store: BlockStore = importlib.import_module(f"{__name__}.{module}").Store(url, ttl_s)
            return store
    raise ValueError(f"store_url must start with one of {'://, '.join(_MODULES)}://")
