"""Tells Dynamo's router which blocks this worker holds."""

import logging
import threading

from dynamo.llm import KvEventPublisher

from trtstack.executor import kv_cache

BUFFERED_EVENTS = 1 << 16
_WAIT_MS = 100
_logger = logging.getLogger(__name__)


class EventRelay:
    """The router knows one pool: here, that of the widest window, which keeps a prefix longest."""

    def __init__(self, manager: kv_cache.KVCacheEventManager) -> None:
        self._manager = manager
        created = manager.get_latest_events(0)  # no request has run yet
        widest = max(created, key=lambda event: event.window_size)
        assert isinstance(widest.data, kv_cache.KVCacheCreatedData)
        self.num_blocks = widest.data.num_blocks_per_cache_level[0]
        self._window, self._next_id = widest.window_size, len(created)
        self._published: set[int] = set()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, publisher: KvEventPublisher) -> None:
        self._thread = threading.Thread(target=self._run, args=[publisher], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()

    def _run(self, publisher: KvEventPublisher) -> None:
        while not self._stopping.is_set():
            for event in self._manager.get_latest_events(_WAIT_MS):
                if event.event_id != self._next_id:  # any of its blocks may have gone untold
                    _logger.warning("KV events were lost: the router forgets this worker's blocks")
                    self._remove(publisher, list(self._published))
                self._next_id = event.event_id + 1
                if event.window_size == self._window:
                    self._relay(publisher, event.data)

    def _relay(self, publisher: KvEventPublisher, data: object) -> None:
        if isinstance(data, kv_cache.KVCacheRemovedData):
            self._remove(publisher, [each for each in data.block_hashes if each in self._published])
        elif isinstance(data, kv_cache.KVCacheStoredData):
            hashes = [block.block_hash for block in data.blocks]
            self._published.update(hashes)
            publisher.publish_stored(
                token_ids=[token for block in data.blocks for token in block.token_ids],
                num_block_tokens=[len(block.token_ids) for block in data.blocks],
                block_hashes=list(map(_signed, hashes)),
                parent_hash=None if data.parent_hash is None else _signed(data.parent_hash),
                cache_salt=data.blocks[0].cache_salt,
            )

    def _remove(self, publisher: KvEventPublisher, hashes: list[int]) -> None:
        if hashes:
            self._published.difference_update(hashes)
            publisher.publish_removed(block_hashes=list(map(_signed, hashes)))


def _signed(block_hash: int) -> int:
    return block_hash - (block_hash >> 63 << 64)
