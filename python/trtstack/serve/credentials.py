"""Who may ask, and whose prompts they share."""

import hashlib
import hmac
import re
from collections.abc import Iterable

from starlette.requests import Request

from trtstack.serve.errors import ApiError

# A Host that nobody can register and point at this machine: an address, or a local name.
_LOCAL_HOST = re.compile(r"(\[.*\]|[\d.]+|[^.]*|.*\.(localhost|local|internal))(:\d+)?", re.I)


class Credentials:
    def __init__(self, keys: Iterable[str]) -> None:
        # Digests, so that the time of a look-up tells nothing of a key.
        self._digests = {hashlib.sha256(key.encode()).digest() for key in keys}

    def identify(self, request: Request) -> bytes | None:
        """The caller's credential, which is None on a server without keys. Raises 401 or 403."""
        credential = self._find(request)
        if self._digests and credential is None:
            raise ApiError(
                "the API key is missing or wrong: send 'Authorization: Bearer KEY', "
                "or 'x-api-key: KEY'",
                status=401,
                code="invalid_api_key",
            )
        self.refuse_web_pages(request)
        return credential

    def refuse_web_pages(self, request: Request) -> None:
        """Any page that a user opens can send requests to their machine, but knows no key."""
        if self._find(request) is None and _is_from_a_foreign_page(request):
            raise ApiError(
                "a request from a web page of another origin, or to this machine under a public "
                "name, needs a key: start the server with --api-key, and send that key",
                status=403,
                code="foreign_origin",
            )

    def _find(self, request: Request) -> bytes | None:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        digests = (hashlib.sha256(key.encode("latin-1").strip()).digest() for key in keys)
        return next((digest for digest in digests if digest in self._digests), None)


def cache_salt(credential: bytes | None, salt: str | None) -> str | None:
    """Equal only for equal keys and salts. The same in every process, since workers share KV."""
    if credential is None:
        return salt
    return hmac.new(credential, (salt or "").encode(), "sha256").hexdigest()


def _is_from_a_foreign_page(request: Request) -> bool:
    """A page can have its own name resolve to this machine, so its origin proves nothing."""
    host = request.headers.get("host", "")
    is_local = _LOCAL_HOST.fullmatch(host) is not None
    if (origin := request.headers.get("origin")) is not None:  # every POST of a browser has one
        return not (is_local and origin.partition("://")[2] == host)
    # A proxy that passes on its own Host has another port in it, or none.
    address, port = request.scope.get("server") or ("", None)
    on_loopback = address.startswith(("127.", "::ffff:127.")) or address == "::1"
    return on_loopback and not is_local and host.endswith(f":{port}")
