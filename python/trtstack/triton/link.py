"""The socket between Triton and a worker. A frame is a list of byte strings, each after its size.

To the worker:    request, call, the model's parameters, request id, outputs, (name, shape, data)...
                  cancel, call
From the worker:  response or final, call, (name, type, shape, data)...
                  error, call, Triton's code, reason
                  alive, seconds until it may be taken for hung, the gauges' readings...
                  ready, the sequences that it accepts
                  failed, reason
"""

import contextlib
import enum
import queue
import socket
import struct
import threading
from collections.abc import Iterator

PROTOCOL = "1"  # kProtocol in cpp/triton/supervisor.cpp

_SIZE = struct.Struct("Q")
_ONE_WRITE_BYTES = 1 << 20


class Code(enum.IntEnum):
    """Triton's."""

    INTERNAL = 1
    INVALID_ARG = 3
    UNAVAILABLE = 4


class Link:
    """Sending never blocks: a thread writes out all that has gathered since its last write."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()  # an empty one ends it
        self._writer = threading.Thread(target=self._write, name="trtstack-link", daemon=True)
        self._writer.start()

    def send(self, *parts: bytes) -> None:
        self.send_frame(frame_of(*parts))

    def send_frame(self, frame: bytes) -> None:
        self._outbox.put(frame)

    def receive(self) -> Iterator[list[bytes]]:
        """Ends when either side has closed the link, or died."""
        with self._peer, self._peer.makefile("rb") as stream:
            with contextlib.suppress(OSError, struct.error):
                while True:
                    [size] = _SIZE.unpack(stream.read(_SIZE.size))
                    if len(frame := stream.read(size)) < size:
                        break
                    yield list(split(frame, _SIZE))
            self.close()

    def close(self) -> None:
        """What was sent before this is still delivered."""
        self._outbox.put(b"")
        self._writer.join()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                frames = [self._outbox.get()]
                while frames[-1] and not self._outbox.empty():
                    frames.append(self._outbox.get())
                is_small = sum(map(len, frames)) <= _ONE_WRITE_BYTES
                for chunk in [b"".join(frames)] if is_small else frames:
                    self._peer.sendall(chunk)
                if not frames[-1]:
                    return self._peer.shutdown(socket.SHUT_RDWR)


def frame_of(*parts: bytes) -> bytes:
    pieces = [_SIZE.pack(sum(map(len, parts)) + _SIZE.size * len(parts))]
    for part in parts:
        pieces += _SIZE.pack(len(part)), part
    return b"".join(pieces)


def split(data: bytes, prefix: struct.Struct) -> Iterator[bytes]:
    """Strings that each follow their size."""
    end = 0
    while end < len(data):
        start = end + prefix.size
        end = start + prefix.unpack_from(data, end)[0]
        yield data[start:end]
