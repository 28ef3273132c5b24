"""Runs an `AsyncEngine` here and its worker in another process, as a replica does."""

import asyncio
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.gpu import profiling
from benchmarks.gpu.driver import dummy_spec_in
from benchmarks.gpu.trace import trace_path
from replica.async_engine import AsyncEngine
from replica.executor.process import WorkerProcess
from replica.input_processor import make_request
from replica.protocol.outputs import EngineOutput
from replica.protocol.requests import GenerationRequest

_SITE = str(Path(__file__).with_name("worker_site"))
_POLL_S = 0.001


class ProcessDriver:
    """The same interface as `Driver`. The event loop runs only while a method waits."""

    def __init__(self, config: dict[str, Any], **settings: Any) -> None:
        self._folder, self._request_ids = tempfile.TemporaryDirectory(), count()
        # No step timeout: the worker stalls while it writes a trace, and the supervisor has one.
        self.spec = dummy_spec_in(self._folder.name, config, step_timeout_s=1e6, **settings)
        self.outputs: dict[str, list[EngineOutput]] = defaultdict(list)
        self._streams: dict[str, asyncio.Task[None]] = {}
        self._error: BaseException | None = None
        self._loop = asyncio.new_event_loop()
        self.worker, self._async_engine = self._loop.run_until_complete(self._start())
        self._async_engine.running.add_done_callback(self._record_error)
        self.engine = self._async_engine.core

    def add(self, prompt: list[int] | bytes, **options: Any) -> str:
        request_id, options = str(next(self._request_ids)), dict(ignore_eos=True, **options)
        request = make_request(self.spec, request_id, prompt, options)
        self._streams[request_id] = task = self._loop.create_task(self._read(request))
        task.add_done_callback(self._record_error)
        task.add_done_callback(lambda _: self._streams.pop(request_id))
        return request_id

    def drain(self) -> None:
        self._wait(lambda: not self._busy())

    def run_until(self, condition: Callable[[], object]) -> None:
        self._wait(lambda: condition() or not self._busy())
        assert condition(), "the requests ended too soon"

    def cancel(self, request_ids: list[str]) -> None:
        for request_id in self._streams.keys() & request_ids:
            self._streams[request_id].cancel()
        self.drain()

    @contextmanager
    def profiled(self) -> Iterator[None]:
        trace_path().unlink(missing_ok=True)
        os.kill(self.worker.pid, profiling.START)
        yield
        os.kill(self.worker.pid, profiling.STOP)
        self._wait(trace_path().exists)

    def tokens(self, request_id: str) -> list[int]:
        return [token for output in self.outputs[request_id] for token in output.tokens]

    def close(self) -> None:
        """Stop the engine and the worker process, which frees its GPU memory."""
        self._loop.run_until_complete(self._async_engine.close())
        self._loop.close()
        self._folder.cleanup()

    async def _start(self) -> tuple[WorkerProcess, AsyncEngine]:
        sys.path.insert(0, _SITE)  # the worker process inherits sys.path
        try:
            worker = await WorkerProcess.start(self.spec)
        finally:
            sys.path.remove(_SITE)
        return worker, AsyncEngine("benchmark", self.spec, worker)

    async def _read(self, request: GenerationRequest) -> None:
        async for update in self._async_engine.generate(request):
            assert all(o.finish != "error" for o in update.outputs), "the logits are not finite"
            self.outputs[request.id] += update.outputs

    def _busy(self) -> bool:
        return bool(self._streams or self.engine.steps_in_flight)

    def _record_error(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._error = self._error or error

    def _wait(self, condition: Callable[[], object]) -> None:
        async def poll() -> None:
            while not (self._error or condition()):
                await asyncio.sleep(_POLL_S)

        self._loop.run_until_complete(poll())
        if self._error:
            raise self._error
