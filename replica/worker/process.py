"""The engine's end of a worker in child processes, where a crash or a hang can be seen."""

import asyncio
import os
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Self

from replica import steps
from replica.errors import SetupError, WorkerError
from replica.model.spec import ModelSpec
from replica.steps import Step, StepResult, WorkerInfo

FRAME = struct.Struct("<I")  # the length of the message that follows
_EXIT_S = 2


class _Rank:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "replica.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._writer: asyncio.StreamWriter | None = None

    async def start(self, *orders: object) -> WorkerInfo:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self.write(pickle.dumps(orders))
        answer: WorkerInfo | SetupError = pickle.loads(await self.read())
        if isinstance(answer, SetupError):
            raise answer
        return answer

    def write(self, message: bytes) -> None:
        if self._writer:
            self._writer.write(FRAME.pack(len(message)) + message)

    async def read(self) -> bytes:
        try:
            header = await self._reader.readexactly(FRAME.size)
            return await self._reader.readexactly(*FRAME.unpack(header))
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            raise WorkerError(f"the worker process {self.process.pid} has ended") from error

    def kill(self) -> None:
        (self._writer or self._socket).close()
        self._writer = None
        self.process.kill()
        if self.process.stdin:
            self.process.stdin.close()


class WorkerProcess:
    """One process for each rank. All get every step, and rank 0 answers."""

    info: WorkerInfo

    def __init__(self, ranks: int) -> None:
        self._ranks = [_Rank() for _ in range(ranks)]
        self._meeting = tempfile.TemporaryDirectory(prefix="warmroute") if ranks > 1 else None
        self._watchers: list[asyncio.Task[None]] = []
        self._failure: WorkerError | None = None
        self.pid = self._ranks[0].process.pid

    @classmethod
    async def start(cls, spec: ModelSpec) -> Self:
        """Return once every rank has loaded its part of the model and warmed up."""
        worker = cls(spec.settings.tensor_parallel_size)
        file = worker._meeting and os.path.join(worker._meeting.name, "ranks")
        try:
            starts = (rank.start(spec, number, file) for number, rank in enumerate(worker._ranks))
            worker.info, *_ = await asyncio.gather(*starts)
        except BaseException:
            worker.close()
            raise
        worker._watchers = [asyncio.create_task(worker._watch(r)) for r in worker._ranks[1:]]
        return worker

    def send(self, step: Step) -> None:
        message = steps.encode(step)
        for rank in self._ranks:
            rank.write(message)

    async def receive(self) -> StepResult:
        try:
            return steps.decode_result(await self._ranks[0].read())
        except WorkerError as error:
            raise self._failure or error from None

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver may never end
                rank.process.wait(_EXIT_S)
        if self._meeting:
            self._meeting.cleanup()

    async def _watch(self, rank: _Rank) -> None:
        """Without this rank, the others would wait in a collective for ever."""
        try:
            await rank.read()
        except WorkerError as error:
            self._failure = error
            self.close()
