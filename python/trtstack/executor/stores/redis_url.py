"""Reads a Redis URL. Unlike redis-py's parser, it takes a password that holds / or ?, refuses what
it does not understand, and never quotes the URL."""

import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote_to_bytes

_FORM = "redis[s]://[[user]:password@]host[:port][/database][?option=value&...]"
_URL = re.compile(
    r"(?P<scheme>\w+)://((?P<user>[^:]*):(?P<password>.*)@)?"
    r"(\[(?P<ipv6>[^\s@\[\]]+)\]|(?P<host>[^\s@:/?#\[\]]+))(:(?P<port>\d{1,5}))?"
    r"(/(?P<database>\d{0,5}))?(\?(?P<options>[^@#]*))?",
    re.ASCII | re.DOTALL,
)
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


@dataclass(frozen=True)
class RedisUrl:
    host: str
    port: int
    user: bytes
    password: bytes = field(repr=False)
    database: int
    is_cluster: bool
    has_tls: bool
    tls_files: dict[str, str]  # by the names of redis-py's arguments


def parse_url(url: str) -> RedisUrl:
    parts = _URL.fullmatch(url)
    if not parts or not 0 < (port := int(parts["port"] or 6379)) < 65536:
        raise ValueError(f"store_url is not of the form {_FORM}")
    login = parts["user"] or "", parts["password"] or ""
    if any(re.search("%(?![0-9a-fA-F]{2})", text) for text in login):
        raise ValueError("store_url has a % that two hexadecimal digits do not follow")
    user, password = map(unquote_to_bytes, login)

    has_tls = parts["scheme"] in ("rediss", "valkeys")
    options = dict(parse_qsl(parts["options"] or "", keep_blank_values=True))
    cluster = options.pop("cluster", "false")
    if cluster not in ("true", "false") or options.keys() - (_TLS_FILES if has_tls else ()):
        raise ValueError(
            f"store_url takes only cluster=true and, with rediss://, {', '.join(_TLS_FILES)}"
        )
    if (database := int(parts["database"] or 0)) and cluster == "true":
        raise ValueError("store_url names a database, but a Redis Cluster has only database 0")
    _check_tls_files(options)
    host = parts["ipv6"] or parts["host"]
    return RedisUrl(host, port, user, password, database, cluster == "true", has_tls, options)


def _check_tls_files(files: dict[str, str]) -> None:
    """redis-py would read them on connecting, and report a bad one as a store that is down."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    name = "ssl_ca_certs"
    try:
        if name in files:
            context.load_verify_locations(files[name])
        name = "ssl_certfile and ssl_keyfile"
        if files.keys() - {"ssl_ca_certs"}:
            # With no password at all, OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(files.get("ssl_certfile", ""), files.get("ssl_keyfile"), "")
    except OSError as error:
        raise ValueError(f"store_url's {name} cannot be used: {error}") from None
