"""Redis or Valkey as the shared KV tier: one server or a cluster, with or without TLS."""

import contextlib
import math
import ssl
import threading
import time
from collections.abc import Iterator
from typing import Any

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from trtstack._executor import DEFAULT_STORE_TTL_S, STORE_TIMEOUT_S
from trtstack.executor.stores.redis_connections import TcpConnection, TlsConnection, call
from trtstack.executor.stores.redis_url import parse_url

# No block has these. They are many, so that any node of a cluster redirects one of them.
_PROBE_KEYS = [f"trtstack:kv:{number:064x}" for number in range(16)]
_DENIED = ("NOAUTH", "NOPERM", "DENIED")
_PASSING = ("BUSY", "LOADING", "CLUSTERDOWN")


class _Refused(ConnectionError):
    """The server is there, and waiting will not help."""


class Store:
    """Raises ValueError if the server refuses the login or a fetch, but not if it is down."""

    def __init__(self, url: str, ttl_s: int | None) -> None:
        self._url = parse_url(url)
        self._name = f"the store at {self._url.host}:{self._url.port}"
        self._ttl_s = ttl_s or DEFAULT_STORE_TTL_S
        self._client: Any = None
        self._lock = threading.Lock()
        try:
            self.touch(_PROBE_KEYS)
            self.get(_PROBE_KEYS[0], memoryview(bytearray()))
        except _Refused as error:
            self.close()
            raise ValueError(str(error)) from None
        except (ConnectionError, RuntimeError):
            pass  # the calls that meet it will report it

    def touch(self, keys: list[str]) -> list[bool]:
        with self._call() as client, client.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.expire(key, self._ttl_s)
            return list(pipeline.execute())

    def get(self, key: str, buffer: memoryview) -> object:
        with self._call(buffer) as client:
            return client.get(key)

    def put(self, key: str, value: memoryview) -> None:
        with self._call() as client:
            client.execute_command("SETEX", key, self._ttl_s, value)

    def erase(self, key: str) -> None:
        with self._call() as client:
            client.delete(key)

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    @contextlib.contextmanager
    def _call(self, destination: memoryview | None = None) -> Iterator[Any]:
        call.deadline, call.destination = time.monotonic() + STORE_TIMEOUT_S, destination
        try:
            with self._lock:  # a cluster's client can be made only while a node is up
                if self._client is None:
                    self._client = self._new_client()
            yield self._client
        except (exceptions.RedisError, exceptions.RedisClusterException) as error:
            raise self._explain(error) from None
        finally:
            call.deadline, call.destination = math.inf, None

    def _new_client(self) -> Any:
        url = self._url
        options: dict[str, Any] = url.tls_files | {
            "host": url.host,
            "port": url.port,
            "connection_class": TlsConnection if url.has_tls else TcpConnection,
            "redis_connect_func": self._log_in,
            "socket_timeout": STORE_TIMEOUT_S,
            "socket_connect_timeout": STORE_TIMEOUT_S,
            "retry": Retry(NoBackoff(), 0),  # the tier computes instead, and probes
            # Neither HELLO nor CLIENT SETINFO, which a user who only reads and writes may not send.
            "protocol": 2,
            "driver_info": None,
        }
        if url.is_cluster:  # the URL's name is kept, since every node's address may change
            return redis.RedisCluster(
                require_full_coverage=False, dynamic_startup_nodes=False, **options
            )
        return redis.Redis.from_pool(redis.ConnectionPool(**options))

    def _log_in(self, connection: Any) -> None:
        """Not left to redis-py, whose errors do not say which step failed."""
        url = self._url
        connection.on_connect()
        try:
            if url.user or url.password:
                connection.send_command("AUTH", *([url.user] if url.user else []), url.password)
                connection.read_response()
        except (redis.AuthenticationError, redis.ResponseError) as error:
            if error.status_code in _PASSING:
                raise
            # The reply may quote the password.
            raise _Refused(f"{self._name} refuses the user or password in store_url") from None
        try:
            if url.database != 0:  # the right to read and write does not cover SELECT
                connection.send_command("SELECT", url.database)
                connection.read_response()
        except redis.ResponseError as error:
            if error.status_code in _PASSING:
                raise
            raise self._refusal(_reply_in(error)) from None

    def _explain(self, error: Exception) -> Exception:
        cause: BaseException | None = error
        while cause is not None:  # a cluster's client wraps the errors of its nodes
            if isinstance(cause, _Refused):
                return _Refused(*cause.args)
            if isinstance(cause, ssl.SSLCertVerificationError):
                return _Refused(f"{self._name} is not trusted: {cause.verify_message}")
            if isinstance(cause, exceptions.MovedError) and not self._url.is_cluster:
                return self._refusal("it is a node of a cluster, so add ?cluster=true")
            reply = _reply_in(cause)
            if reply.startswith(_DENIED) or "cluster support disabled" in reply:
                return self._refusal(reply)
            cause = cause.__cause__ or cause.__context__
        if call.is_late:
            return ConnectionError(f"{self._name} took more than {STORE_TIMEOUT_S} s to answer")
        if isinstance(error, redis.InvalidResponse):
            return ConnectionError(f"{self._name} does not speak the Redis protocol")
        if isinstance(error, redis.ResponseError):
            kind = ConnectionError if error.status_code in _PASSING else RuntimeError
            return kind(f"{self._name} answers {_reply_in(error)}")
        return ConnectionError(f"{self._name} cannot be reached: {error}")

    def _refusal(self, reason: str) -> _Refused:
        return _Refused(f"{self._name} refuses store_url: {reason}")


def _reply_in(error: BaseException) -> str:
    """redis-py takes the code off those replies that it has a class for."""
    code = getattr(error, "status_code", None) or ""
    return f"{code} {str(error).removeprefix(code).strip()}".strip()
