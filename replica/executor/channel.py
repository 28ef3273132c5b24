"""Length-prefixed messages over a socket between an engine and a worker's process."""

import asyncio
import os
import socket
import struct

from replica.errors import WorkerError

FRAME = struct.Struct("<I")  # the length of the message that follows


class EngineEnd:
    def __init__(self) -> None:
        self._socket, self.theirs = socket.socketpair()
        self._writer: asyncio.StreamWriter | None = None
        self.pid = 0

    async def open(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)

    def write(self, message: bytes) -> None:
        if self._writer:
            self._writer.write(FRAME.pack(len(message)) + message)

    async def read(self) -> bytes:
        try:
            header = await self._reader.readexactly(FRAME.size)
            return await self._reader.readexactly(*FRAME.unpack(header))
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            raise WorkerError(f"the worker process {self.pid} has ended") from error

    def close(self) -> None:
        (self._writer or self._socket).close()
        self._writer = None


class WorkerEnd:
    """Blocking. The worker's process exits when the engine closes the socket."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=os.dup(descriptor))  # a number that select can take

    def write(self, message: bytes) -> None:
        self.socket.sendall(FRAME.pack(len(message)) + message)

    def read(self) -> bytes:
        return self._take(*FRAME.unpack(self._take(FRAME.size)))

    def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += self.socket.recv(size - len(data), socket.MSG_WAITALL) or os._exit(0)
        return data
