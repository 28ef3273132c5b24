"""The EngineClient for `--standalone`: one engine on the gateway's own event loop, and no Ray."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import count

from replica.async_engine import AsyncEngine
from replica.errors import SetupError, WorkerError, one_line
from replica.executor.process import WorkerProcess
from replica.logger import logger
from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import BlockHash, CachedCounts
from replica.protocol.outputs import EngineUpdate, GatewayLoad
from replica.protocol.requests import GenerationRequest, LeaseRenewal
from router.view import FleetView
from serve_app.client.engine_client import EngineLostError
from serve_app.http.errors import ApiError
from serve_app.models.start_failure import log_failure, reason_of, refusal, retry_delay_s

_STATS_PERIOD_S = 0.25
_POLL_S = 0.05  # for a request that waits for a restart
_FAILED_STARTS = 3  # in a row, after which requests are refused and do not wait
_MAX_RESTART_DELAY_S = 30


class InProcessClient:
    """When the worker dies or hangs, a new engine replaces the old, as a new replica would."""

    def __init__(self, spec: ModelSpec) -> None:
        self.view = FleetView()
        self._spec = spec
        self._engine: AsyncEngine | None = None
        self._failed_starts = 0
        self.start_error: str | None = None

    async def start(self, worker: WorkerProcess) -> None:
        """Load the model in a worker that has just been spawned, and start an engine on it."""
        await worker.load(self._spec)
        engine = AsyncEngine(secrets.token_hex(4), self._spec, worker)
        try:
            await engine.warm_up_from_store(self._spec.settings.handover_timeout_s)
            await engine.compute_warm_prompts()
        except BaseException:
            await engine.close()
            raise
        self._engine, self._failed_starts = engine, 0
        self.view.update({engine.name: engine.core.stats()})

    async def save_to_store(self) -> None:
        if self._engine:
            await self._engine.save_to_store(self._spec.settings.handover_timeout_s)

    async def close(self) -> None:
        if self._engine:
            await self._engine.close()

    async def run(self) -> None:
        while engine := self._engine:
            while not engine.running.done():
                self.view.update({engine.name: engine.core.stats()})
                await asyncio.wait([engine.running], timeout=_STATS_PERIOD_S)
            self.view.update({})
            if engine.running.cancelled():  # by `close`
                return
            error = engine.running.exception()
            trace = None if isinstance(error, WorkerError) else error
            logger.error(f"The engine has failed, and is being restarted: {error}", exc_info=trace)
            await self._restart()

    async def _restart(self) -> None:
        while True:
            try:
                return await self.start(self._spawn())
            except (SetupError, WorkerError, OSError) as error:
                logger.error(f"The engine could not start: {one_line(error)}")
                await asyncio.sleep(min(2**self._failed_starts - 1, _MAX_RESTART_DELAY_S))
                self._failed_starts += 1

    async def generate(
        self, request: GenerationRequest, load: GatewayLoad, prefer: str | None
    ) -> AsyncGenerator[EngineUpdate]:
        engine = await self._running_engine()
        # There is no choice to make, but this is how the view and the metrics count a request.
        self.view.choose(request, {engine.name}, self._spec.settings.routing_policy)
        try:
            async with aclosing(engine.generate(request, load)) as updates:
                async for update in updates:
                    yield update
        except WorkerError as error:
            await asyncio.wait([engine.running])  # or a retry could find this engine again
            raise EngineLostError from error

    async def renew_leases(self, replica: str, renewal: LeaseRenewal, load: GatewayLoad) -> None:
        self._engine_named(replica).renew_leases(renewal, load)

    async def count_cached(self, replica: str, hashes: Sequence[BlockHash]) -> CachedCounts:
        return await self._engine_named(replica).peer_connector.stored(hashes)

    async def count_in_store(self, replica: str, hashes: Sequence[BlockHash]) -> int:
        return await self._engine_named(replica).peer_connector.in_store(hashes)

    def _engine_named(self, replica: str) -> AsyncEngine:
        if self._engine is None or self._engine.name != replica:
            raise EngineLostError
        return self._engine

    async def _running_engine(self) -> AsyncEngine:
        while self._engine is None or self._engine.running.done():
            self._check_may_wait()
            await asyncio.sleep(_POLL_S)
        return self._engine

    def _check_may_wait(self) -> None:
        if self._failed_starts >= _FAILED_STARTS:
            reason = "The engine fails to start. The server's log gives the reason."
            raise ApiError(503, reason, code="replicas_failed")

    def _spawn(self) -> WorkerProcess:
        return WorkerProcess(self._spec.settings.tensor_parallel_size, own_group=True)


class ExtraInProcessClient(InProcessClient):
    """For an extra model. It starts while the others serve, and tries until it has."""

    def __init__(self, spec: ModelSpec, gpu: asyncio.Lock) -> None:
        """A worker sizes its cache by the change in a GPU's free memory, so `gpu` lets one load."""
        super().__init__(spec)
        self._turn = gpu if spec.settings.device == "cuda" else asyncio.Lock()
        self._spawned: WorkerProcess | None = self._spawn()  # it imports torch in the meantime

    @property
    def is_starting(self) -> bool:
        return not (self._engine or self.start_error)

    async def run(self) -> None:
        await self._restart()
        await super().run()

    async def close(self) -> None:
        if self._spawned:
            self._spawned.close()
        await super().close()

    async def _restart(self) -> None:
        for failures in count(1):
            try:
                async with self._turn:
                    self._spawned = self._spawned or self._spawn()
                    await self.start(self._spawned)
                self._spawned = self.start_error = None
                return
            except Exception as error:
                if (reason := reason_of(error)) != self.start_error:
                    log_failure(self._spec.name, reason)
                self._spawned, self.start_error = None, reason
            await asyncio.sleep(retry_delay_s(failures))

    def _check_may_wait(self) -> None:
        if self.start_error:
            raise refusal(self._spec.name)
