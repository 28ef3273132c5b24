"""The engine's end of a worker in child processes, where a crash or a hang can be seen."""

import asyncio
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Self

from replica.errors import SetupError, WorkerError
from replica.executor.channel import EngineEnd
from replica.executor.grammar_cache import GrammarCache
from replica.model_config.spec import ModelSpec
from replica.protocol import steps
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput, WorkerInfo

_EXIT_S = 2


class _Rank:
    def __init__(self) -> None:
        self.steps, self.grammars = EngineEnd(), EngineEnd()
        with self.steps.theirs as first, self.grammars.theirs as second:
            descriptors = first.fileno(), second.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-m", "replica.worker", *map(str, descriptors)],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.steps.pid = self.grammars.pid = self.process.pid

    async def start(self, *orders: object) -> WorkerInfo:
        await self.steps.open()
        await self.grammars.open()
        self.steps.write(pickle.dumps(orders))
        answer: WorkerInfo | SetupError = pickle.loads(await self.steps.read())
        if isinstance(answer, SetupError):
            raise answer
        return answer

    def kill(self) -> None:
        self.steps.close()
        self.grammars.close()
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
        self.grammars = GrammarCache([rank.grammars for rank in self._ranks])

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

    def send(self, step: SchedulerOutput) -> None:
        message = steps.encode(step)
        for rank in self._ranks:
            rank.steps.write(message)

    async def receive(self) -> ModelRunnerOutput:
        try:
            return steps.decode_result(await self._ranks[0].steps.read())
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
            await rank.steps.read()
        except WorkerError as error:
            self._failure = error
            self.close()
