"""Runs the worker in child processes, so that its crash or hang does not take the engine along."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, Self

from replica.errors import SetupError, WorkerError
from replica.executor.adapter_cache import AdapterCache, cache_capacity
from replica.executor.channel import EngineEnd
from replica.executor.grammar_cache import GrammarCache
from replica.logger import logger
from replica.model_config.spec import ModelSpec
from replica.protocol import steps
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput, WorkerInfo

_EXIT_S = 2


@dataclass
class Rank:
    """A worker's process, and the engine's ends of its channels."""

    pid: int
    steps: EngineEnd
    grammars: EngineEnd
    adapters: EngineEnd
    stdin: IO[bytes]  # the worker exits when it closes
    child: subprocess.Popen[bytes] | None = None  # None if another process has preloaded it

    def __post_init__(self) -> None:
        for channel in self.channels:
            channel.pid = self.pid

    @property
    def channels(self) -> tuple[EngineEnd, ...]:
        return self.steps, self.grammars, self.adapters

    @classmethod
    def spawn(cls, own_group: bool) -> Self:
        ends = EngineEnd(), EngineEnd(), EngineEnd()
        with ExitStack() as theirs:
            descriptors = [theirs.enter_context(end.theirs).fileno() for end in ends]
            child = subprocess.Popen(
                [sys.executable, "-m", "replica.worker", *map(str, descriptors)],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                process_group=0 if own_group else None,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        assert child.stdin
        return cls(child.pid, *ends, child.stdin, child)

    async def load(self, spec: ModelSpec, rank: int, rendezvous_file: str | None) -> WorkerInfo:
        for channel in self.channels:
            await channel.open()
        if self.child:
            self.steps.write(pickle.dumps((spec, rank, rendezvous_file)))
        while isinstance(message := pickle.loads(await self.steps.read()), str):
            if rank == 0:
                logger.info(f"worker stage={message}")
        if isinstance(message, SetupError):
            raise message
        info: WorkerInfo = message
        return info

    def disconnect(self) -> None:
        for channel in self.channels:
            channel.close()
        self.stdin.close()

    def kill(self) -> None:
        self.disconnect()
        if self.child:
            self.child.kill()
        else:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        if self.child:
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver may never end
                self.child.wait(_EXIT_S)


class WorkerProcess:
    """One process for each rank. All get every step, and rank 0 answers."""

    info: WorkerInfo

    def __init__(self, ranks: int, own_group: bool = False, preloaded: Rank | None = None) -> None:
        """Spawn the processes. They import torch while the caller gets ready to `load`.

        With `own_group`, a signal to the caller's process group misses them, so it can drain.
        """
        self._ranks = [preloaded] if preloaded else [Rank.spawn(own_group) for _ in range(ranks)]
        self._rendezvous = tempfile.TemporaryDirectory(prefix="warmroute") if ranks > 1 else None
        self._watchers: list[asyncio.Task[None]] = []
        self._failure: WorkerError | None = None
        self.pid = self._ranks[0].pid
        self.grammars = GrammarCache([rank.grammars for rank in self._ranks])
        self.adapters = AdapterCache([rank.adapters for rank in self._ranks])

    @classmethod
    async def start(cls, spec: ModelSpec) -> Self:
        worker = cls(spec.settings.tensor_parallel_size)
        await worker.load(spec)
        return worker

    async def load(self, spec: ModelSpec) -> None:
        """Return once every rank has loaded its part of the model and warmed up."""
        self.adapters.capacity = cache_capacity(spec)
        file = os.path.join(self._rendezvous.name, "ranks") if self._rendezvous else None
        try:
            loads = (rank.load(spec, number, file) for number, rank in enumerate(self._ranks))
            self.info, *_ = await asyncio.gather(*loads)
        except BaseException:
            self.close()
            raise
        self._watchers = [asyncio.create_task(self._watch(rank)) for rank in self._ranks[1:]]

    def send(self, step: SchedulerOutput) -> None:
        """The contents of KV blocks follow their message, both ways. msgpack would copy them."""
        contents = [transfer.data for transfer in step.transfers if not transfer.sources]
        if contents:
            step = step._replace(transfers=[t._replace(data=b"") for t in step.transfers])
        message = steps.encode(step)
        self.adapters.num_loads += len(step.adapter_loads)
        for rank in self._ranks:
            rank.steps.write(message, contents)

    async def receive(self) -> ModelRunnerOutput:
        channel = self._ranks[0].steps
        try:
            result = steps.decode_result(await channel.read())
            if result.contents:
                return result._replace(contents=[await channel.read() for _ in result.contents])
            return result
        except WorkerError as error:
            raise self._failure or error from None

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            rank.wait()
        if self._rendezvous:
            self._rendezvous.cleanup()

    async def _watch(self, rank: Rank) -> None:
        """Without this rank, the others would wait in a collective for ever."""
        try:
            await rank.steps.read()
        except WorkerError as error:
            self._failure = error
            self.close()
