"""An engine and its worker process on an event loop, with a stream of updates for each request."""

import asyncio
import gc
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from contextvars import Context
from dataclasses import dataclass, field, replace

from replica.engine.core import Engine
from replica.errors import WorkerError
from replica.executor.process import WorkerProcess
from replica.kv_cache.peer_connector import Peer, PeerConnector
from replica.kv_cache.warm_prompts import pin_warm_prompts
from replica.model_config.spec import ModelSpec
from replica.protocol import EngineLoad, EngineOutput, EngineUpdate, GenerationRequest, Logprobs

# Ray's cost is per update, not per token, so a stream's tokens travel in batches. Its first
# token and its last never wait.
_MIN_INTERVAL_S = {"cuda": 0.025, "cpu": 0.05}  # a CPU's model pays for updates with its own cores
_UPDATES_PER_S = 300  # shared by all streams
_CPU_UPDATES_PER_S, _CPU_INTERVAL_S = 60, 0.125  # fewer, for as long as streams stay this smooth
_ACCEPT_S = 0.15  # a request that starts this soon is accepted and started in one update
_NOTICE_S = 0.2  # for an update to leave this process
_WATCH_S = 0.5
_SLOW_STEP = 10  # times its expected length that a step may take, if that exceeds the timeout
# Above the objects that a step makes and frees for each sequence, or every step would collect.
_GC_OBJECTS_PER_SEQUENCE = 20


@dataclass
class _Stream:
    unfinished: set[int]
    outputs: list[EngineOutput] = field(default_factory=list)
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    due: float = 0.0  # when the next tokens may leave
    growing: dict[int, tuple[list[int], list[Logprobs]]] = field(default_factory=dict)  # by choice

    def add(self, output: EngineOutput) -> None:
        """A choice's tokens join its output that waits to be sent.

        An object for each step would cost the garbage collector, and Ray, far more.
        """
        if output.finish:
            self.unfinished.discard(output.choice)
            self.outputs.append(output)
        elif lists := self.growing.get(output.choice):
            lists[0].extend(output.tokens)
            lists[1].extend(output.logprobs)
        else:
            tokens, logprobs = self.growing[output.choice] = [*output.tokens], [*output.logprobs]
            self.outputs.append(output._replace(tokens=tokens, logprobs=logprobs))

    def take(self) -> list[EngineOutput]:
        outputs, self.outputs, self.growing = self.outputs, [], {}
        return outputs


class AsyncEngine:
    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        worker: WorkerProcess,
        peer_named: Callable[[str], Peer] | None = None,
    ) -> None:
        gc.set_threshold(
            max(gc.get_threshold()[0], _GC_OBJECTS_PER_SEQUENCE * spec.settings.max_num_seqs)
        )
        self._peer_named, self._copying = peer_named, set[asyncio.Task[None]]()
        self._name, self._spec, self._worker = name, spec, worker
        self.engine = Engine(spec, worker.info, time.time)  # routers compare its times
        self.copier = PeerConnector(self.engine, spec.fingerprint, self._send_steps)
        self._streams: dict[str, _Stream] = {}
        self._queued: set[str] = set()
        self._last_load = self.engine.load()
        self._trial = asyncio.Lock()
        self.running = asyncio.create_task(self._run())  # it ends only by failing

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[EngineUpdate]:
        """Yield an acceptance, then outputs. Leaving early cancels the request.

        Suspects are tried one at a time, each until its first token. A suspect's caller hears that
        its turn has come before the worker does, and so knows whether to blame it for a crash.
        """
        async with AsyncExitStack() as held, AsyncExitStack() as trial:
            if request.suspect:
                await trial.enter_async_context(self._trial)
                yield EngineUpdate(self._name, False, [], self._load())
                await asyncio.sleep(_NOTICE_S)
            if grammar := request.sampling.grammar:
                await held.enter_async_context(self._worker.grammars.holding(grammar))
            async for update in await held.enter_async_context(aclosing(self._updates(request))):
                if request.suspect and update.outputs:
                    await trial.aclose()
                yield update

    async def _updates(self, request: GenerationRequest) -> AsyncGenerator[EngineUpdate]:
        self._check_running()
        if self._peer_named is None or (request.holder and request.holder.replica == self._name):
            request = replace(request, holder=None)
        if (copy := self.engine.add(request)) and self._peer_named:
            # It outlives its request, since others may be waiting for the same blocks.
            # In its request's context, Serve could not tell its calls apart, and would cancel them.
            copying = self.copier.make(copy, self._peer_named(copy.replica))
            task = asyncio.create_task(copying, context=Context())
            self._copying.add(task)
            task.add_done_callback(self._copying.discard)
        stream = self._streams[request.id] = _Stream(set(request.outputs))
        self._queued.add(request.id)
        accepting = asyncio.get_running_loop().call_later(_ACCEPT_S, stream.ready.set)
        try:
            self._send_steps()
            while stream.unfinished or stream.outputs:
                await stream.ready.wait()
                stream.ready.clear()
                accepting.cancel()
                self._check_running()
                if outputs := stream.take():
                    stream.due = time.monotonic() + self._interval_s()
                yield EngineUpdate(
                    self._name, request.id not in self._queued, outputs, self._load()
                )
        finally:
            del self._streams[request.id]
            self._queued.discard(request.id)
            self.engine.cancel(request.id)
            self._send_steps()

    async def compute_warm_prompts(self) -> None:
        for request in pin_warm_prompts(self._spec, self.engine.cache):
            async for _ in self._updates(request):
                pass

    async def close(self) -> None:
        self.running.cancel()
        with suppress(asyncio.CancelledError, WorkerError):
            await self.running

    def _load(self) -> EngineLoad:
        """Measuring it visits every sequence, so the updates after one step share it."""
        if self._last_load.version != self.engine.version:
            self._last_load = self.engine.load()
        return self._last_load

    def _interval_s(self) -> float:
        streams, device = len(self._streams), self._spec.settings.device
        frugal = min(streams / _CPU_UPDATES_PER_S, _CPU_INTERVAL_S) if device == "cpu" else 0
        return max(_MIN_INTERVAL_S[device], streams / _UPDATES_PER_S, frugal)

    def _check_running(self) -> None:
        if self.running.done():
            raise WorkerError("the engine has stopped")

    def _send_steps(self) -> None:
        while not self.running.done() and (step := self.engine.schedule()):
            self._worker.send(step)
            if step.admitted:
                for request_id in [*filter(self.engine.has_started, self._queued)]:
                    self._queued.remove(request_id)
                    self._streams[request_id].ready.set()

    async def _run(self) -> None:
        tasks = asyncio.create_task(self._commit_results()), asyncio.create_task(self._watch())
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in (*tasks, *self._copying):
                task.cancel()
            self._worker.close()
            for stream in self._streams.values():
                stream.ready.set()

    async def _commit_results(self) -> None:
        while True:
            outputs = self.engine.commit(await self._worker.receive())
            self._send_steps()
            now = time.monotonic()
            for output in outputs:
                stream = self._streams[output.request_id]
                stream.add(output)
                if output.finish or now >= stream.due:
                    stream.ready.set()

    async def _watch(self) -> None:
        """It counts its own rounds, so that a pause of this process is not blamed on the worker."""
        engine, stalled_s = self.engine, 0.0
        while stalled_s < max(
            self._spec.settings.step_timeout_s, _SLOW_STEP * engine.expected_step_s()
        ):
            steps, busy = engine.totals().steps, engine.steps_in_flight
            await asyncio.sleep(_WATCH_S)
            stalled_s = stalled_s + _WATCH_S if busy and engine.totals().steps == steps else 0.0
        raise WorkerError(f"the worker {self._worker.pid} has ended no step for {stalled_s:g} s")
