"""Keeps responses in memory, for `previous_response_id`."""

import threading
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

from trtstack.serve.errors import ApiError

_ENTRY_BYTES = 512  # beyond its JSON


class Stored(NamedTuple):
    response: bytes  # JSON
    history: bytes  # the JSON of a `History`. It is whole, so no entry needs another

    @property
    def size(self) -> int:
        return len(self.response) + len(self.history) + _ENTRY_BYTES


class ResponseStore:
    """Each credential finds only its own. Thread-safe.

    When it is full, the credential that holds the most loses what it has used least recently. So
    no caller can push another below an equal share.
    """

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self._entries = defaultdict[bytes | None, OrderedDict[str, Stored]](OrderedDict)
        self._sizes = Counter[bytes | None]()
        self._lock = threading.Lock()

    def put(self, credential: bytes | None, response_id: str, entry: Stored) -> None:
        if entry.size > self.max_size:
            return
        with self._lock:
            self._entries[credential][response_id] = entry
            self._sizes[credential] += entry.size
            while self._sizes.total() > self.max_size:
                [(owner, _)] = self._sizes.most_common(1)
                self._sizes[owner] -= self._entries[owner].popitem(last=False)[1].size

    def get(self, credential: bytes | None, response_id: str) -> Stored:
        with self._lock:
            return self._own(credential, response_id)

    def delete(self, credential: bytes | None, response_id: str) -> None:
        with self._lock:
            self._sizes[credential] -= self._own(credential, response_id).size
            del self._entries[credential][response_id]

    def _own(self, credential: bytes | None, response_id: str) -> Stored:
        entries = self._entries[credential]
        if response_id not in entries:
            raise ApiError(
                f"the response {response_id[:256]!r} was not found: it was never stored with this "
                "key, or has been deleted, or has made room for newer ones",
                status=404,
                code="previous_response_not_found",
            )
        entries.move_to_end(response_id)
        return entries[response_id]
