"""A worker in child processes with blocking calls, for `LLM` with tensor parallelism."""

import asyncio
import threading
from concurrent.futures import Future
from weakref import finalize

from replica.executor.process import WorkerProcess
from replica.model_config.spec import ModelSpec
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput, WorkerInfo


class BlockingWorker:
    """Runs a WorkerProcess on a private event loop, since the caller's may be running already.

    The loop and the processes end when this object is garbage collected.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._loop = loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        finalize(self, loop.call_soon_threadsafe, loop.call_later, 0.1, loop.stop)
        self._worker = asyncio.run_coroutine_threadsafe(WorkerProcess.start(spec), loop).result()
        finalize(self, loop.call_soon_threadsafe, self._worker.close)
        self._sent = 0
        self._reading: Future[ModelRunnerOutput] | None = None
        self.info: WorkerInfo = self._worker.info

    @property
    def busy(self) -> bool:
        return self._sent > 0

    def stage_adapter(self, digest: str) -> None:
        """Have the ranks read an adapter. They keep it at least until the next call."""

        async def stage() -> None:
            async with self._worker.adapters.staged(digest):
                pass

        asyncio.run_coroutine_threadsafe(stage(), self._loop).result()

    def send(self, step: SchedulerOutput) -> None:
        self._sent += 1
        self._loop.call_soon_threadsafe(self._worker.send, step)

    def receive(self) -> ModelRunnerOutput:
        """If it is interrupted, the next call goes on waiting for the same result."""
        reading = self._reading or asyncio.run_coroutine_threadsafe(
            self._worker.receive(), self._loop
        )
        self._reading = reading
        result = reading.result()
        self._sent, self._reading = self._sent - 1, None
        return result
