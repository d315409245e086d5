"""What enters and leaves the KV cache. Replaces `tensorrt_llm.bindings.executor.kv_cache`."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from trtstack import _executor

_LONGEST_WAIT_MS = 100  # Python handles signals only between calls into C++
_DEFAULT_PRIORITY = 35  # TensorRT-LLM's. There are no retention priorities here


@dataclass(frozen=True, slots=True)
class UniqueToken:
    token_id: int
    token_extra_id: int = 0


@dataclass(frozen=True, slots=True)
class KVCacheCreatedData:
    num_blocks_per_cache_level: list[int]  # the pool's, and 0: tiers hold copies, and go untold


@dataclass(frozen=True, slots=True)
class KVCacheStoredBlockData:
    block_hash: int  # 64 bits, of its tokens, those before them, the salt and the adapter
    token_ids: list[int]
    lora_id: int | None
    cache_salt: str | None
    cache_salt_id: int | None
    cache_level: int = 0
    priority: int = _DEFAULT_PRIORITY

    @property
    def tokens(self) -> list[UniqueToken]:
        return list(map(UniqueToken, self.token_ids))


@dataclass(frozen=True, slots=True)
class KVCacheStoredData:
    parent_hash: int | None
    blocks: list[KVCacheStoredBlockData]  # each follows the one before


@dataclass(frozen=True, slots=True)
class KVCacheRemovedData:
    block_hashes: list[int]


class KVCacheUpdatedData:
    """Never sent: no block changes its level or its priority."""


@dataclass(frozen=True, slots=True)
class KVCacheEvent:
    event_id: int  # counts from 0, so a gap tells of events that the buffer dropped
    window_size: int  # layers of each window have events of their own. Full attention: max_seq_len
    data: KVCacheCreatedData | KVCacheStoredData | KVCacheRemovedData

    def to_dict(self) -> dict[str, Any]:
        """As TensorRT-LLM's `LLM.get_kv_cache_events` gives it."""
        match self.data:
            case KVCacheCreatedData(counts):
                data: dict[str, Any] = {"type": "created", "num_blocks_per_cache_level": counts}
            case KVCacheStoredData(parent, blocks):
                stored = list(map(_block_to_dict, blocks))
                data = {"type": "stored", "parent_hash": parent, "blocks": stored}
            case KVCacheRemovedData(hashes):
                data = {"type": "removed", "block_hashes": hashes}
        return {"event_id": self.event_id, "data": data, "window_size": self.window_size}


class KVCacheEventManager:
    """Each event goes to one caller."""

    def __init__(self, native: Callable[[], _executor.Executor]) -> None:
        self._native = native

    def get_latest_events(self, timeout_ms: float | timedelta | None = None) -> list[KVCacheEvent]:
        """Waits until there is an event, the timeout has passed, or the executor has stopped."""
        if isinstance(timeout_ms, timedelta):
            timeout_ms = timeout_ms / timedelta(milliseconds=1)
        deadline = math.inf if timeout_ms is None else time.monotonic() + timeout_ms / 1000
        native = self._native()
        while True:
            stopped = not native.can_enqueue_requests() and native.shutdown(0)
            left_ms = max(0.0, 1000 * (deadline - time.monotonic()))
            events = native.await_kv_events(math.ceil(min(left_ms, _LONGEST_WAIT_MS)))
            if events or stopped or left_ms <= _LONGEST_WAIT_MS:
                return [KVCacheEvent(id_, window, _data_of(*data)) for id_, window, data in events]


def _data_of(
    kind: str, *fields: Any
) -> KVCacheCreatedData | KVCacheStoredData | KVCacheRemovedData:
    if kind == "created":
        return KVCacheCreatedData([*fields, 0])
    if kind == "removed":
        return KVCacheRemovedData(*fields)
    parent, blocks, lora_id, salt = fields
    number, _, text = salt.decode().partition(":")  # as `Request` joins them
    owner = lora_id, text or None, None if number in ("", "None") else int(number)
    stored = [KVCacheStoredBlockData(hash_, tokens, *owner) for hash_, tokens in blocks]
    return KVCacheStoredData(parent, stored)


def _block_to_dict(block: KVCacheStoredBlockData) -> dict[str, Any]:
    tokens = [{"type": "unique_token", "token_id": t, "token_extra_id": 0} for t in block.token_ids]
    names = ("block_hash", "lora_id", "cache_salt", "cache_salt_id", "cache_level", "priority")
    return {"type": "stored_block", "tokens": tokens} | {n: getattr(block, n) for n in names}
