"""Length-prefixed messages over a socket between an engine and a worker's process."""

import asyncio
import io
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from replica.errors import WorkerError

FRAME = struct.Struct("<I")  # the length of the message that follows
_BUFFER_BYTES = 64 << 10
_PIECE_BYTES = 256 << 10  # asyncio copies what the socket does not take at once
_SOCKET_BYTES = 4 << 20  # asked for. The system may allow less.


def framed(message: bytes) -> bytes:
    return FRAME.pack(len(message)) + message


class EngineEnd(asyncio.BufferedProtocol):
    """Not on asyncio's streams, which would copy KV blocks three times on the event loop."""

    def __init__(self, connected: socket.socket | None = None) -> None:
        """Without a socket that is `connected` to a worker, `theirs` is for a new one."""
        if connected is None:
            connected, self.theirs = socket.socketpair()
        self.socket, self.pid = connected, 0
        self._transport: asyncio.Transport | None = None
        self._unsent, self._is_full = deque[bytes | memoryview](), False
        self._messages = asyncio.Queue[bytes | io.BytesIO | None]()  # None once it has closed
        self._buffer, self._filled = memoryview(bytearray(_BUFFER_BYTES)), 0
        # A message that is too long for that buffer is received in place.
        self._large, self._missing = io.BytesIO(), 0

    async def open(self) -> None:
        _widen(self.socket)
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(lambda: self, sock=self.socket)

    def write(self, message: bytes, large: Sequence[bytes | memoryview] = ()) -> None:
        """Each of `large` follows as a message of its own, and is not copied on the way."""
        self._unsent.append(framed(message))
        for data in large:
            view = memoryview(data)
            self._unsent.append(FRAME.pack(len(view)))
            starts = range(0, len(view), _PIECE_BYTES)
            self._unsent += (view[start : start + _PIECE_BYTES] for start in starts)
        self._flush()

    async def read(self) -> bytes:
        if (message := await self._messages.get()) is None:
            self._messages.put_nowait(None)
            raise WorkerError(f"the worker process {self.pid} has ended")
        return message if isinstance(message, bytes) else message.getvalue()  # with no copy

    def close(self) -> None:
        if self._transport:
            self._transport.abort()
        else:
            self.socket.close()
        self._transport = None

    def _flush(self) -> None:
        while self._unsent and not self._is_full:
            piece = self._unsent.popleft()
            if self._transport and not self._transport.is_closing():
                self._transport.write(piece)

    # asyncio calls these.

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        asyncio.get_running_loop().call_soon(self._flush)

    def connection_lost(self, _: Exception | None) -> None:
        self._messages.put_nowait(None)
        self.resume_writing()  # which drops what is unsent

    def get_buffer(self, _: int) -> memoryview:
        if self._missing:
            return self._large.getbuffer()[-self._missing :]
        return self._buffer[self._filled :]

    def buffer_updated(self, size: int) -> None:
        if self._missing:
            self._missing -= size
            if not self._missing:
                self._messages.put_nowait(self._large)
            return
        rest = self._buffer[: self._filled + size]
        while len(rest) >= FRAME.size:
            end = FRAME.size + FRAME.unpack_from(rest)[0]
            if end <= len(rest):
                self._messages.put_nowait(bytes(rest[FRAME.size : end]))
            elif end > _BUFFER_BYTES:
                self._large, self._missing = io.BytesIO(bytes(end - FRAME.size)), end - len(rest)
                self._large.write(rest[FRAME.size :])
            else:
                break
            rest = rest[end:]
        self._buffer[: len(rest)], self._filled = rest, len(rest)


class WorkerEnd:
    """Blocking. The worker's process exits when the engine closes the socket."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=os.dup(descriptor))  # a number that select can take
        _widen(self.socket)

    def write(self, message: bytes) -> None:
        self.socket.sendall(framed(message))

    def write_large(self, message: bytes) -> None:
        self.socket.sendall(FRAME.pack(len(message)))
        self.socket.sendall(message)

    def read_large(self) -> memoryview:
        """Into a NumPy array, for which Linux is asked for huge pages. Small ones cost more to
        fault in than the copy does."""
        import numpy as np  # not before a new worker has set its signal handlers

        rest = message = np.empty(FRAME.unpack(self._take(FRAME.size)), np.uint8).data
        while rest:
            rest = rest[self.socket.recv_into(rest, 0, socket.MSG_WAITALL) or os._exit(0) :]
        return message

    def read(self) -> bytes:
        return self._take(*FRAME.unpack(self._take(FRAME.size)))

    def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += self.socket.recv(size - len(data), socket.MSG_WAITALL) or os._exit(0)
        return data


def _widen(end: socket.socket) -> None:
    """So that KV blocks cross in fewer turns of the two processes."""
    with suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
