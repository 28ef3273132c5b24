"""Length-prefixed messages over a socket between an engine and a worker's process."""

import asyncio
import os
import socket
import struct

from replica.errors import WorkerError

FRAME = struct.Struct("<I")  # the length of the message that follows


def framed(message: bytes) -> bytes:
    return FRAME.pack(len(message)) + message


class EngineEnd:
    def __init__(self, connected: socket.socket | None = None) -> None:
        """Without a socket that is `connected` to a worker, `theirs` is for a new one."""
        if connected is None:
            connected, self.theirs = socket.socketpair()
        self.socket, self.pid = connected, 0
        self._writer: asyncio.StreamWriter | None = None

    async def open(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self.socket)

    def write(self, message: bytes) -> None:
        if self._writer:
            self._writer.write(framed(message))

    async def read(self) -> bytes:
        try:
            header = await self._reader.readexactly(FRAME.size)
            return await self._reader.readexactly(*FRAME.unpack(header))
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            raise WorkerError(f"the worker process {self.pid} has ended") from error

    def close(self) -> None:
        (self._writer or self.socket).close()
        self._writer = None


class WorkerEnd:
    """Blocking. The worker's process exits when the engine closes the socket."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=os.dup(descriptor))  # a number that select can take

    def write(self, message: bytes) -> None:
        self.socket.sendall(framed(message))

    def read(self) -> bytes:
        return self._take(*FRAME.unpack(self._take(FRAME.size)))

    def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += self.socket.recv(size - len(data), socket.MSG_WAITALL) or os._exit(0)
        return data
