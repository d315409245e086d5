"""Mooncake Store as the shared KV tier."""

import socket
import threading
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from trtstack._executor import STORE_TIMEOUT_S

_CONSENT = "listen_on_all_interfaces"
_FORM = f"mooncake://master[:port]?{_CONSENT}=true[&option=value...]"
_DEFAULTS = {
    _CONSENT: "false",
    "metadata": "P2PHANDSHAKE",
    "protocol": "tcp",
    "devices": "",
    "local_host": "",  # the address from which the master is reached
    "segment_bytes": "0",
    "buffer_bytes": str(256 << 20),
}
_MASTER_PORT = 50051
# Mooncake's error codes.
_ABSENT = (-703, -704)  # REPLICA_IS_NOT_READY, OBJECT_NOT_FOUND
_UNREACHABLE = (-900, -901)  # RPC_FAIL, RPC_TIMEOUT


class Store:
    """Connects once the master is there, so that a worker can start before it."""

    def __init__(self, url: str, ttl_s: int | None) -> None:
        if ttl_s is not None:
            raise ValueError("store_ttl does not apply to Mooncake, which evicts when it is full")
        self._master, self._options = _parse(url)
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            raise ValueError(
                f"a mooncake:// store needs trtstack's [mooncake] extra and libibverbs: {error}"
            ) from None
        self._new_client = MooncakeDistributedStore
        self._client: Any = None
        self._lock = threading.Lock()

    def touch(self, keys: list[str]) -> list[bool]:
        statuses = self._connected().batch_is_exist(keys)
        _check(min(statuses, default=0), "look up")
        return [status == 1 for status in statuses]

    def get(self, key: str, buffer: memoryview) -> object:
        client = self._connected()
        if (value := client.get_buffer(key)) is not None:
            return value
        size = client.get_size(key)  # get_buffer gives None for any failure too
        if size in _ABSENT:
            return None
        _check(size, "read")
        raise RuntimeError(f"Mooncake has a block of {size} bytes, and could not read it")

    def put(self, key: str, value: memoryview) -> None:
        _check(self._connected().upsert(key, value), "store")

    def erase(self, key: str) -> None:
        status = self._connected().remove(key, force=True)  # reading it has just leased it
        if status not in _ABSENT:
            _check(status, "erase")

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _connected(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = self._connect()
            return self._client

    def _connect(self) -> Any:
        host, port = self._master
        master = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        # Without a master, setup() would retry for 90 s, and it holds the GIL.
        try:
            with socket.create_connection(self._master, STORE_TIMEOUT_S) as probe:
                own_address = probe.getsockname()[0]
        except OSError as error:
            raise ConnectionError(f"{master} cannot be reached: {error}") from None
        client, options = self._new_client(), self._options
        status = client.setup(
            options["local_host"] or own_address,
            options["metadata"],
            int(options["segment_bytes"]),
            int(options["buffer_bytes"]),
            options["protocol"],
            options["devices"],
            master,
        )
        if status != 0:
            raise ConnectionError(f"Mooncake's setup with {master} failed with error {status}")
        return client


def _parse(url: str) -> tuple[tuple[str, int], dict[str, str]]:
    try:
        parts = urlsplit(url)
        port = parts.port or _MASTER_PORT
        given = dict(parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True))
    except ValueError:
        raise ValueError(f"store_url is not of the form {_FORM}") from None
    if not parts.hostname or "@" in parts.netloc or parts.path.strip("/") or parts.fragment:
        raise ValueError(f"store_url is not of the form {_FORM}")
    if unknown := given.keys() - _DEFAULTS.keys():
        raise ValueError(f"store_url has the option {min(unknown)}; known: {', '.join(_DEFAULTS)}")
    options = _DEFAULTS | given
    for name in ("segment_bytes", "buffer_bytes"):
        if not options[name].isdecimal():
            raise ValueError(f"{name} in store_url must be a whole number")
    if options[_CONSENT] != "true":
        raise ValueError(
            "Mooncake's client listens on every network interface, with no authentication: "
            f"to allow that, add the option {_CONSENT}=true to store_url"
        )
    return (parts.hostname, port), options


def _check(status: int, action: str) -> None:
    if status < 0:
        kind = ConnectionError if status in _UNREACHABLE else RuntimeError
        raise kind(f"Mooncake could not {action} a block: error {status}")
