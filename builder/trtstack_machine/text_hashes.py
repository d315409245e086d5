"""The hashes of an engine's text files and of its config.json, however an editor or git saved them.

cpp/runtime/engine/text_hashes.cpp checks the same.
"""

import codecs
import hashlib
import json
from typing import Any

_OWN_HASH = "config_sha256"


def text_sha256(content: bytes) -> str:
    """A byte-order mark and Windows' line ends mean nothing to JSON or to Jinja."""
    return hashlib.sha256(content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")).hexdigest()


def text_has_sha256(content: bytes, digest: object) -> bool:
    return hashlib.sha256(content).hexdigest() == digest or text_sha256(content) == digest


def dump_config(config: dict[str, Any]) -> str:
    """The text of a config.json, which holds its own hash."""

    def with_hash(digest: str) -> str:
        return json.dumps(config | {_OWN_HASH: digest}, indent=2) + "\n"

    return with_hash(_config_sha256(with_hash("").encode()))


def config_was_changed(content: bytes) -> bool:
    """Of a JSON object. One with no hash of its own cannot tell."""
    digest: object = json.loads(content).get(_OWN_HASH)
    digits = str(digest).encode(errors="replace")
    return digest is not None and _config_sha256(content.replace(digits, b"", 1)) != digest


def _config_sha256(content: bytes) -> str:
    return text_sha256(content.translate(None, b" \t\r\n"))
