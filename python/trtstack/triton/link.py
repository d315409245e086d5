"""The connection between a front and the host: lists of JSON messages over a Unix socket."""

import base64
import contextlib
import hashlib
import json
import os
import queue
import socket
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

Message: TypeAlias = dict[str, Any]

_CREDENTIALS = struct.Struct("3i")  # process, user, group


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
        with self._peer, self._peer.makefile("rb") as lines, contextlib.suppress(OSError):
            for line in lines:
                if line.endswith(b"\n"):
                    yield from json.loads(line, object_hook=_decode_array)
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
                line = json.dumps(list(filter(None, messages)), default=_encode_array)
                self._peer.sendall(line.encode() + b"\n")
            self._peer.shutdown(socket.SHUT_RDWR)


def _encode_array(array: Any) -> Message:
    data = np.ascontiguousarray(array, np.float32).tobytes()
    return {"float32": base64.b64encode(data).decode(), "shape": array.shape}


def _decode_array(fields: Message) -> Any:
    if "float32" not in fields:
        return fields
    return np.frombuffer(base64.b64decode(fields["float32"]), np.float32).reshape(fields["shape"])
