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
_PIECE_BYTES = 256 << 10  # asyncio copies what the socket does not take at once
_SOCKET_BYTES = 4 << 20  # asked for. The system may allow less.


def framed(message: bytes) -> bytes:
    return FRAME.pack(len(message)) + message


class EngineEnd:
    def __init__(self, connected: socket.socket | None = None) -> None:
        """Without a socket that is `connected` to a worker, `theirs` is for a new one."""
        if connected is None:
            connected, self.theirs = socket.socketpair()
        self.socket, self.pid = connected, 0
        self._writer: asyncio.StreamWriter | None = None
        self._unsent = deque[bytes | memoryview]()
        self._sending: asyncio.Task[None] | None = None

    async def open(self) -> None:
        _widen(self.socket)
        self._reader, self._writer = await asyncio.open_connection(sock=self.socket)

    def write(self, message: bytes, large: Sequence[bytes | memoryview] = ()) -> None:
        """Each of `large` follows as a message of its own, and is not copied on the way."""
        if not self._writer:
            return
        if not (large or self._sending):
            return self._writer.write(framed(message))
        self._unsent.append(framed(message))
        for view in map(memoryview, large):
            self._unsent.append(FRAME.pack(len(view)))
            self._unsent += (
                view[at : at + _PIECE_BYTES] for at in range(0, len(view), _PIECE_BYTES)
            )
        self._sending = self._sending or asyncio.create_task(self._send_unsent())

    async def _send_unsent(self) -> None:
        with suppress(ConnectionError):  # `read` reports it
            while self._unsent and self._writer:
                self._writer.write(self._unsent.popleft())
                await self._writer.drain()
        self._unsent.clear()
        self._sending = None

    async def read(self) -> bytes:
        try:
            header = await self._reader.readexactly(FRAME.size)
            (size,) = FRAME.unpack(header)
            if size <= _PIECE_BYTES:
                return await self._reader.readexactly(size)
            # In pieces, or the reader would gather it all, and then stall the loop to copy it.
            message = io.BytesIO()
            while rest := size - message.tell():
                message.write(await self._reader.readexactly(min(rest, _PIECE_BYTES)))
            return message.getvalue()
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            raise WorkerError(f"the worker process {self.pid} has ended") from error

    def close(self) -> None:
        (self._writer or self.socket).close()
        self._writer = None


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
