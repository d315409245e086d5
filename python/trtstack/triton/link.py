"""The connection between a front and the host: lists of JSON messages over a Unix socket.

The bytes and arrays in a list follow its line, raw, so that a large one costs no time to encode.
"""

import contextlib
import functools
import hashlib
import json
import os
import queue
import socket
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

Message: TypeAlias = dict[str, Any]

_CREDENTIALS = struct.Struct("3i")  # process, user, group
_ONE_WRITE_BYTES = 1 << 20


def address_of(model_folder: str) -> str:
    """In Linux's abstract namespace, and the same for the models of one server and repository."""
    repository = hashlib.sha256(os.fsencode(Path(model_folder).absolute().parent)).hexdigest()
    return f"\0trtstack-triton-{os.getppid()}-{repository[:16]}"


def connect(address: str) -> "Link":
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.connect(address)
    except OSError:
        peer.close()
        raise
    return Link(peer)


class Link:
    """Sending never blocks: a thread writes out all that has gathered since its last write."""

    def __init__(self, peer: socket.socket) -> None:
        credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():  # an abstract socket has no mode
            peer.close()
            raise PermissionError("the other end belongs to another user")
        self._peer = peer
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="trtstack-link", daemon=True)
        self._writer.start()

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def receive(self) -> Iterator[Message]:
        """Ends when either side has closed the link, or died."""
        with self._peer, self._peer.makefile("rb") as stream, contextlib.suppress(OSError):
            attach = functools.partial(_read_attachment, stream)
            for line in stream:
                if line.endswith(b"\n"):
                    yield from json.loads(line, object_hook=attach)
        self.close()

    def close(self) -> None:
        """What was sent before this is still delivered."""
        self._outbox.put(None)
        self._writer.join()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            messages: list[Message | None] = []
            while None not in messages[-1:]:
                messages = [self._outbox.get()]
                while messages[-1] is not None and not self._outbox.empty():
                    messages.append(self._outbox.get())
                for chunk in _encode(list(filter(None, messages))):
                    self._peer.sendall(chunk)
            self._peer.shutdown(socket.SHUT_RDWR)


def _encode(messages: list[Message]) -> list[Any]:
    attachments: list[Any] = []

    def describe(value: Any) -> Message:
        if isinstance(value, bytes):
            attachments.append(value)
            return {"attached": len(value)}
        attachments.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return {"attached": value.nbytes, "dtype": value.dtype.str, "shape": value.shape}

    chunks = [json.dumps(messages, default=describe).encode() + b"\n", *attachments]
    return [b"".join(chunks)] if sum(map(len, chunks)) <= _ONE_WRITE_BYTES else chunks


def _read_attachment(stream: IO[bytes], fields: Message) -> Any:
    if "attached" not in fields:
        return fields
    if len(data := stream.read(fields["attached"])) < fields["attached"]:
        raise ConnectionError("the link ended within a message")
    if "dtype" not in fields:
        return data
    return np.frombuffer(data, fields["dtype"]).reshape(fields["shape"])
