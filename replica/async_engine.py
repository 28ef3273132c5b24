"""An engine and its worker process on an event loop, with a stream of updates for each request."""

import asyncio
import gc
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import AsyncExitStack, aclosing, suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from replica.engine.core import Engine
from replica.engine.loop import EngineLoop
from replica.errors import WorkerError
from replica.executor.allocator import reuse_large_buffers
from replica.executor.process import WorkerProcess
from replica.kv_cache.connector import PeerCopy
from replica.kv_cache.peer_connector import Peer, PeerConnector
from replica.kv_cache.store_planner import StoreRead
from replica.kv_cache.warm_prompts import pin_warm_prompts
from replica.model_config.spec import ModelSpec
from replica.protocol.outputs import EngineUpdate, GatewayLoad, UpdateBatch
from replica.protocol.requests import GenerationRequest, LeaseRenewal
from replica.protocol.stats import EngineLoad
from replica.protocol.steps import SchedulerOutput
from replica.streams.buffer import OutputBuffer
from replica.streams.outbox import Outbox
from replica.streams.pace import Pace

if TYPE_CHECKING:
    from replica.kv_store.store_connector import StoreConnector

_ACCEPT_S = 0.15  # a request that starts this soon is accepted and started in one update
_FLUSH_S = 0.2  # for an update to leave this process
_WATCHDOG_PERIOD_S = 0.5
_HEARTBEAT_S = 1.0
_LEASE_S = 70  # longer than a replica may drain, since no renewal reaches it then
_SPARE_CALLS = 64  # for renewals and for peers
_SLOW_STEP = 10  # times its expected length that a step may take, if that exceeds the timeout
# Above the objects that a step makes and frees for each sequence, or every step would collect.
_GC_OBJECTS_PER_SEQUENCE = 20


class AsyncEngine:
    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        worker: WorkerProcess,
        get_peer: Callable[[str], Peer] | None = None,
    ) -> None:
        """`name` is the replica's id. `get_peer` finds another replica by its id."""
        gc.set_threshold(
            max(gc.get_threshold()[0], _GC_OBJECTS_PER_SEQUENCE * spec.settings.max_num_seqs)
        )
        self.name, self._spec, self._worker = name, spec, worker
        self.core = Engine(spec, worker.info, time.time)  # routers compare replicas' times
        self._engine_loop = EngineLoop(self.core, self._send)
        fingerprint = f"{spec.fingerprint} {worker.info.arithmetic}"
        self.peer_connector = PeerConnector(self.core.kv_connector, fingerprint, self._submit)
        self.store = self._open_store(fingerprint)
        self._get_peer, self._copies = get_peer, set[asyncio.Task[None]]()
        self._outboxes: dict[str, Outbox] = {}  # by gateway. "" has the requests with no lease.
        self._streams: dict[str, tuple[Outbox, OutputBuffer]] = {}  # by request
        self._adapters = {adapter.digest for adapter in spec.adapters}
        self._pace = Pace(spec.settings.device)
        self._queued: set[str] = set()  # the requests that have not started
        self._last_load = self.core.load()
        self._suspect_lock = asyncio.Lock()
        self.running = asyncio.create_task(self._run())  # it ends only by failing, or by `close`

    async def generate(
        self, request: GenerationRequest, gateway_load: GatewayLoad | None = None
    ) -> AsyncGenerator[EngineUpdate]:
        """Yield an acceptance, then outputs. Closing the generator aborts the request.

        Suspects of earlier crashes run one at a time, each until its first token. A suspect is
        accepted before the worker sees it, so its caller knows whether to blame it for a crash.
        """
        async with AsyncExitStack() as stack, AsyncExitStack() as alone:
            if request.suspect:
                await alone.enter_async_context(self._suspect_lock)
                yield EngineUpdate(self.name, started=False, outputs=[], load=self._load())
                await asyncio.sleep(_FLUSH_S)
            if grammar := request.sampling.grammar:
                await stack.enter_async_context(self._worker.grammars.compiled(grammar))
            if (adapter := request.namespace.adapter) in self._adapters:  # else it is refused
                await stack.enter_async_context(self._worker.adapters.staged(adapter))
            updates = self._stream(request, gateway_load)
            async for update in await stack.enter_async_context(aclosing(updates)):
                if request.suspect and update.outputs:
                    await alone.aclose()
                yield update

    async def feed(self, gateway: str, feed_id: str) -> AsyncGenerator[UpdateBatch]:
        """Yield the updates of a gateway's streams together, for as long as it has any here."""
        if outbox := self._outboxes.get(gateway):
            async with aclosing(outbox.feed_updates(feed_id)) as batches:
                async for batch in batches:
                    yield batch

    def renew_leases(self, renewal: LeaseRenewal, gateway_load: GatewayLoad) -> None:
        """Keep the requests that a gateway listens to, and drop its others."""
        if outbox := self._outboxes.get(renewal.gateway):
            outbox.unrenewed_s, outbox.gateway_load = 0, gateway_load
            for request_id, buffer in outbox.buffers.items():
                lease = buffer.request.lease
                if lease and lease.number < renewal.sent and lease.number not in renewal.numbers:
                    self._drop(request_id)
        for end in renewal.session_ends:
            self.core.end_session(end)
        self.core.sessions.set_held(renewal.gateway, renewal.held)

    async def compute_warm_prompts(self) -> None:
        for request in pin_warm_prompts(self._spec, self.core.block_pool):
            async for _ in self._stream(request, None):
                pass

    async def warm_up_from_store(self, timeout_s: float) -> None:
        if self.store and timeout_s > 0:
            await self._while_running(self.store.warm_up(timeout_s))

    async def save_to_store(self, timeout_s: float) -> None:
        """Write what is worth keeping, before a stop."""
        if self.store and timeout_s > 0:
            await self._while_running(self.store.save(timeout_s))

    async def close(self) -> None:
        self.running.cancel()
        with suppress(asyncio.CancelledError, WorkerError):
            await self.running

    def _open_store(self, fingerprint: str) -> "StoreConnector | None":
        if not (planner := self.core.store_planner):
            return None
        from replica.kv_store.store_connector import StoreConnector  # which needs obstore

        reuse_large_buffers()
        read_blocks = partial(self.peer_connector.read, fingerprint)
        arithmetic, connector = self._worker.info.arithmetic, self.core.kv_connector
        store = StoreConnector(
            self._spec, arithmetic, planner, connector, read_blocks, self._submit
        )
        self.peer_connector.count_stored = store.count
        return store

    async def _while_running(self, work: Coroutine[Any, Any, None]) -> None:
        """Give up as soon as the engine fails, since the work needs its worker."""
        task = asyncio.create_task(work)
        try:
            await asyncio.wait([task, self.running], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        if task.done():
            task.result()

    async def _stream(
        self, request: GenerationRequest, gateway_load: GatewayLoad | None
    ) -> AsyncGenerator[EngineUpdate]:
        self._check_running()
        if self._get_peer is None or (request.holder and request.holder.replica == self.name):
            request = replace(request, holder=None)
        copy = self.core.add_request(request)
        if isinstance(copy, PeerCopy) and self._get_peer:
            self._start_copy(self.peer_connector.fetch(copy, self._get_peer(copy.replica)))
        elif isinstance(copy, StoreRead) and self.store:
            self._start_copy(self.store.fetch(copy))
        gateway = request.lease.gateway if request.lease else ""
        outbox = self._outboxes.setdefault(gateway, Outbox(self.name, self._load))
        outbox.gateway_load = gateway_load or outbox.gateway_load
        outbox.add(buffer := OutputBuffer(request))
        self._streams[request.id] = outbox, buffer
        self._queued.add(request.id)
        acceptance = asyncio.get_running_loop().call_later(_ACCEPT_S, buffer.ready.set)
        try:
            self._submit()
            async with aclosing(outbox.own_updates(buffer)) as updates:
                async for update in updates:
                    acceptance.cancel()
                    yield update
        finally:
            outbox.remove(buffer)
            del self._streams[request.id]
            if not outbox.buffers:
                del self._outboxes[gateway]
            self._queued.discard(request.id)
            self.core.abort_request(request.id)
            self._submit()

    async def _run(self) -> None:
        work = [self._step_forever(), self._watchdog(), self._watch_leases()]
        if self.store:
            work.append(self.store.run())
        tasks = [asyncio.create_task(coroutine) for coroutine in work]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in (*tasks, *self._copies):
                task.cancel()
            self._worker.close()
            for outbox in self._outboxes.values():
                outbox.wake_calls()

    async def _step_forever(self) -> None:
        while True:
            result = await self._worker.receive()
            for output in self._engine_loop.on_result(result):
                outbox, buffer = self._streams[output.request_id]
                if buffer.add(output):
                    outbox.send(buffer)
                    if output.finish == "grammar_error":
                        self._worker.grammars.invalidate(buffer.request.sampling.grammar)
            if self.store:
                self.store.on_step()
            self._pace.observe_step(result.seconds, now := time.monotonic())
            for outbox in self._outboxes.values():
                outbox.send_round_if_due(self._pace, now)

    async def _watch_leases(self) -> None:
        """Drop the requests of gateways that are silent, and give the others a sign of life."""
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            # Serve holds calls back from a full replica, renewals too.
            calls = len(self._streams) + len(self._outboxes)
            is_full = calls > self._spec.settings.max_replica_calls - _SPARE_CALLS
            for outbox in [self._outboxes[gateway] for gateway in self._outboxes if gateway]:
                outbox.unrenewed_s += 0 if is_full else _HEARTBEAT_S
                if outbox.unrenewed_s > _LEASE_S:
                    outbox.unrenewed_s = 0
                    for request_id in outbox.buffers:
                        self._drop(request_id)
                outbox.send_heartbeat()

    def _drop(self, request_id: str) -> None:
        outbox, buffer = self._streams[request_id]
        outbox.abandon(buffer)
        self._queued.discard(request_id)
        self.core.abort_request(request_id)
        self._submit()

    def _submit(self) -> None:
        if not self.running.done():
            self._engine_loop.submit()

    def _send(self, step: SchedulerOutput) -> None:
        self._worker.send(step)
        if step.new_requests:
            for request_id in [*filter(self.core.has_started, self._queued)]:
                self._queued.remove(request_id)
                outbox, buffer = self._streams[request_id]
                buffer.started = True
                outbox.send(buffer)

    def _start_copy(self, copying: Coroutine[Any, Any, None]) -> None:
        # It outlives its request, since others may be waiting for the same blocks. In that
        # request's context, Serve could not tell its calls apart, and would cancel them.
        task = asyncio.create_task(copying, context=Context())
        self._copies.add(task)
        task.add_done_callback(self._copies.discard)

    def _load(self) -> EngineLoad:
        """Measuring it visits every sequence, so the updates after one step share it."""
        self._check_running()
        if self._last_load.version != self.core.version:
            self._last_load = self.core.load()
        return self._last_load

    def _check_running(self) -> None:
        if self.running.done():
            raise WorkerError("the engine has stopped")

    async def _watchdog(self) -> None:
        """Raise if the worker hangs. It counts its own rounds, so that a pause of this process
        is not blamed on the worker."""
        engine, timeout_s, stalled_s = self.core, self._spec.settings.step_timeout_s, 0.0
        while stalled_s < max(timeout_s, _SLOW_STEP * engine.expected_step_s()):
            steps, busy = engine.counters().steps, engine.steps_in_flight
            await asyncio.sleep(_WATCHDOG_PERIOD_S)
            stalled = busy and engine.counters().steps == steps
            stalled_s = stalled_s + _WATCHDOG_PERIOD_S if stalled else 0.0
        raise WorkerError(f"the worker {self._worker.pid} has ended no step for {stalled_s:g} s")
