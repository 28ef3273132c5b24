"""Runs the worker in child processes, so that its crash or hang does not take the engine along."""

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
from replica.logger import logger
from replica.model_config.spec import ModelSpec
from replica.protocol import steps
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput, WorkerInfo

_EXIT_S = 2


class _Rank:
    def __init__(self, own_group: bool) -> None:
        self.steps, self.grammars = EngineEnd(), EngineEnd()
        with self.steps.theirs as first, self.grammars.theirs as second:
            descriptors = first.fileno(), second.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-m", "replica.worker", *map(str, descriptors)],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                process_group=0 if own_group else None,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.steps.pid = self.grammars.pid = self.process.pid

    async def load(self, spec: ModelSpec, rank: int, rendezvous_file: str | None) -> WorkerInfo:
        await self.steps.open()
        await self.grammars.open()
        self.steps.write(pickle.dumps((spec, rank, rendezvous_file)))
        while isinstance(message := pickle.loads(await self.steps.read()), str):
            if rank == 0:
                logger.info(f"worker stage={message}")
        if isinstance(message, SetupError):
            raise message
        info: WorkerInfo = message
        return info

    def kill(self) -> None:
        self.steps.close()
        self.grammars.close()
        self.process.kill()
        if self.process.stdin:
            self.process.stdin.close()


class WorkerProcess:
    """One process for each rank. All get every step, and rank 0 answers."""

    info: WorkerInfo

    def __init__(self, ranks: int, own_group: bool = False) -> None:
        """Spawn the processes. They import torch while the caller gets ready to `load`.

        With `own_group`, a signal to the caller's process group misses them, so it can drain.
        """
        self._ranks = [_Rank(own_group) for _ in range(ranks)]
        self._rendezvous = tempfile.TemporaryDirectory(prefix="warmroute") if ranks > 1 else None
        self._watchers: list[asyncio.Task[None]] = []
        self._failure: WorkerError | None = None
        self.pid = self._ranks[0].process.pid
        self.grammars = GrammarCache([rank.grammars for rank in self._ranks])

    @classmethod
    async def start(cls, spec: ModelSpec) -> Self:
        worker = cls(spec.settings.tensor_parallel_size)
        await worker.load(spec)
        return worker

    async def load(self, spec: ModelSpec) -> None:
        """Return once every rank has loaded its part of the model and warmed up."""
        file = os.path.join(self._rendezvous.name, "ranks") if self._rendezvous else None
        try:
            loads = (rank.load(spec, number, file) for number, rank in enumerate(self._ranks))
            self.info, *_ = await asyncio.gather(*loads)
        except BaseException:
            self.close()
            raise
        self._watchers = [asyncio.create_task(self._watch(rank)) for rank in self._ranks[1:]]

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
        if self._rendezvous:
            self._rendezvous.cleanup()

    async def _watch(self, rank: _Rank) -> None:
        """Without this rank, the others would wait in a collective for ever."""
        try:
            await rank.steps.read()
        except WorkerError as error:
            self._failure = error
            self.close()
