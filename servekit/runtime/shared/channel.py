"""Messages between a worker and the engine: JSON on a socket, and arrays in shared memory.

The memory is a memfd, which has no name: it needs no room in /dev/shm, and the kernel frees it with
its last user, however that ends.
"""

import json
import math
import mmap
import os
import socket
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from servekit.runtime.record import Variant
from servekit.runtime.types import Json, NDArray

_MAX_HEADER_BYTES = 2**16
_DESCRIPTOR_BYTES = socket.CMSG_LEN(struct.calcsize("i"))
_MIN_BUFFER_BYTES = 2**20
_ALIGNMENT = 64


class HostedNetwork(BaseModel):
    """How the engine process runs one network, as it tells each worker that connects."""

    description: str
    cpu_variant: Variant | None
    takes_jpegs: bool = False


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def is_own_user(connection: socket.socket) -> bool:
    """Whether the peer runs as this user. An abstract socket has no file permissions to do this."""
    layout = struct.Struct("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    _, user, _ = layout.unpack(credentials)
    return bool(user == os.geteuid())


class _Message(NamedTuple):
    text: bytes
    header: Json
    views: list[NDArray]


class Channel:
    """One end of a connection between a worker and the engine.

    The two ends take turns, and each writes only to its own buffer. No other connection sees either
    buffer, so no reply can reach the wrong worker. Most messages differ from the previous one only
    in the arrays' values, so each end caches its last header and layout.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._send_buffer: mmap.mmap | None = None
        self._receive_buffer: mmap.mmap | None = None
        self._sent = self._received = _Message(b"", {}, [])
        self._sent_layout: object = None

    def send(self, header: Json, arrays: Sequence[NDArray] = ()) -> None:
        layout, file = (header, [(array.dtype, array.shape) for array in arrays]), None
        if layout != self._sent_layout:
            file = self._lay_out(header, arrays)
            self._sent_layout = layout
        for view, array in zip(self._sent.views, arrays, strict=True):
            view[...] = array
        if file is None:
            self.connection.send(self._sent.text)
            return
        try:
            socket.send_fds(self.connection, [self._sent.text], [file])
        finally:
            os.close(file)

    def receive(self) -> tuple[Json, list[NDArray]]:
        """Return a header and arrays. The arrays are views, valid until the next message."""
        text, attached, _, _ = self.connection.recvmsg(_MAX_HEADER_BYTES, _DESCRIPTOR_BYTES)
        if not text:
            raise ConnectionResetError("the other end closed the connection")
        for _, _, number in attached:
            with os.fdopen(int.from_bytes(number, sys.byteorder), "r+b") as file:
                self._receive_buffer = mmap.mmap(file.fileno(), 0)
        if attached or text != self._received.text:
            header, places = json.loads(text)
            self._received = _Message(text, header, _views(self._receive_buffer, places))
        return self._received.header, self._received.views

    def _lay_out(self, header: Json, arrays: Sequence[NDArray]) -> int | None:
        """Place the arrays in the buffer. Return the file descriptor of a new buffer, if any."""
        places, size = [], 0
        for array in arrays:
            if array.dtype.kind not in "biufc":
                raise TypeError(f"A shared engine takes arrays of numbers, not of {array.dtype}.")
            places.append((array.dtype.str, array.shape, size))
            size += math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT
        file = (
            self._grow(size) if self._send_buffer is None or len(self._send_buffer) < size else None
        )
        text = json.dumps([header, places]).encode()
        self._sent = _Message(text, header, _views(self._send_buffer, places))
        return file

    def _grow(self, size: int) -> int:
        size = max(_MIN_BUFFER_BYTES, size + size // 4)
        file = os.memfd_create("servekit-tensors")
        try:
            os.posix_fallocate(file, 0, size)  # fails here if memory is short, not with SIGBUS
            self._send_buffer = mmap.mmap(file, size)
        except OSError as error:
            os.close(file)
            raise MemoryError(
                f"Can't allocate {size:,} bytes of shared memory ({error.strerror}). Allow more "
                "memory, lower batchSize, or set `sharedEngine: false`."
            ) from None
        return file


def _views(buffer: mmap.mmap | None, places: Sequence[tuple[str, Any, int]]) -> list[NDArray]:
    return [np.ndarray(shape, dtype, buffer, offset) for dtype, shape, offset in places]
