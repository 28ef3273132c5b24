"""The engine's end of a worker in a child process, where a crash or a hang can be seen."""

import asyncio
import os
import pickle
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from typing import Self

from replica import steps
from replica.errors import SetupError, WorkerError
from replica.model.spec import ModelSpec
from replica.steps import Step, StepResult, WorkerInfo

FRAME = struct.Struct("<I")  # the length of the message that follows
_EXIT_S = 2


class WorkerProcess:
    info: WorkerInfo

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self.pid = process.pid

    @classmethod
    async def start(cls, spec: ModelSpec) -> Self:
        """Return once the worker has loaded the model and warmed up."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "replica.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        worker = cls(process, *await asyncio.open_connection(sock=ours))
        try:
            worker._write(pickle.dumps(spec))
            answer = pickle.loads(await worker._read())
            if isinstance(answer, SetupError):
                raise answer
        except BaseException:
            worker.close()
            raise
        worker.info = answer
        return worker

    def send(self, step: Step) -> None:
        self._write(steps.encode(step))

    async def receive(self) -> StepResult:
        return steps.decode_result(await self._read())

    def close(self) -> None:
        self._writer.close()
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver may never end
            self._process.communicate(timeout=_EXIT_S)

    def _write(self, message: bytes) -> None:
        self._writer.write(FRAME.pack(len(message)) + message)

    async def _read(self) -> bytes:
        try:
            header = await self._reader.readexactly(FRAME.size)
            return await self._reader.readexactly(*FRAME.unpack(header))
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            raise WorkerError(f"the worker process {self.pid} has ended") from error
