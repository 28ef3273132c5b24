"""An engine and its worker process on an event loop, with a stream of updates for each request."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field

from replica.engine.core import Engine
from replica.errors import WorkerError
from replica.model.spec import ModelSpec
from replica.protocol import Output, Request, Stats, Update
from replica.worker.process import WorkerProcess

# Ray's cost is per update, not per token, so a stream's tokens travel in batches. Its first
# token and its last never wait.
_MIN_INTERVAL_S = 0.025
_UPDATES_PER_S = 300  # shared by all streams
_FLEET_SUMMARY_BYTES = 1 << 20  # Serve sends every replica's stats whenever one changes


@dataclass
class _Stream:
    unfinished: set[int]
    outputs: list[Output] = field(default_factory=list)
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    due: float = 0.0  # when the next update may leave


class EngineService:
    def __init__(self, name: str, spec: ModelSpec, worker: WorkerProcess) -> None:
        self._name, self._spec, self._worker = name, spec, worker
        self.engine = Engine(spec, worker.info, time.monotonic)
        self._streams: dict[str, _Stream] = {}
        self.running = asyncio.create_task(self._commit_results())  # it ends only by failing

    async def generate(self, request: Request) -> AsyncGenerator[Update]:
        """Yield an acceptance, then outputs. Leaving early cancels the request."""
        self._check_running()
        self.engine.add(request)
        stream = self._streams[request.id] = _Stream(set(request.outputs))
        try:
            self._send_steps()
            yield Update(self._name, [], self.engine.load())
            while stream.unfinished or stream.outputs:
                await stream.ready.wait()
                stream.ready.clear()
                self._check_running()
                outputs, stream.outputs = stream.outputs, []
                interval = max(_MIN_INTERVAL_S, len(self._streams) / _UPDATES_PER_S)
                stream.due = time.monotonic() + interval
                yield Update(self._name, outputs, self.engine.load())
        finally:
            del self._streams[request.id]
            self.engine.cancel(request.id)
            self._send_steps()

    def stats(self) -> Stats:
        settings, summary = self._spec.settings, b""
        if settings.enable_prefix_caching:
            most_bytes = _FLEET_SUMMARY_BYTES // settings.most_replicas
            summary = self.engine.cache.summary.encode(most_bytes)
        identity = os.getpid(), self._spec.fingerprint, self._worker.info.hardware
        return Stats(*identity, settings.block_size, self.engine.load(), summary)

    async def close(self) -> None:
        self.running.cancel()
        with suppress(asyncio.CancelledError, WorkerError):
            await self.running

    def _check_running(self) -> None:
        if self.running.done():
            raise WorkerError("the engine has stopped")

    def _send_steps(self) -> None:
        while not self.running.done() and (step := self.engine.schedule()):
            self._worker.send(step)

    async def _commit_results(self) -> None:
        try:
            while True:
                outputs = self.engine.commit(await self._worker.receive())
                self._send_steps()
                now = time.monotonic()
                for output in outputs:
                    stream = self._streams[output.request_id]
                    stream.outputs.append(output)
                    if output.finish:
                        stream.unfinished.discard(output.choice)
                    if output.finish or now >= stream.due:
                        stream.ready.set()
        finally:
            self._worker.close()
            for stream in self._streams.values():
                stream.ready.set()
