"""The two classes that Ray Serve runs: an engine replica, and a gateway."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from replica.async_engine import AsyncEngine
from replica.errors import RequestError
from replica.executor.preload import take_over
from replica.executor.process import WorkerProcess
from replica.heap import settle_heap
from replica.logger import logger
from replica.model_config.spec import ModelSpec
from replica.protocol.outputs import EngineUpdate, GatewayLoad, UpdateBatch
from replica.protocol.requests import GenerationRequest, LeaseRenewal
from router.scaling import pressure_of
from serve_app.client.peers import Peers
from serve_app.http.auth import KeyDigests
from serve_app.models.sharing import ExtraModel
from serve_app.without_torch import hide_torch


class EngineDeployment:
    start_worker = WorkerProcess.start

    async def __init__(self, spec: ModelSpec, preloaded: str | None) -> None:  # type: ignore[misc]
        """`preloaded` is the address of a worker that the first replica may take over."""
        name = serve.get_replica_context().replica_id.unique_id
        settings = spec.settings
        # A replica with a store learns from its `Peers` when it is being drained.
        peers = Peers(name, spec.fingerprint) if settings.has_peers or settings.kv_store else None
        get_peer = peers.get if peers and settings.has_peers else None
        worker = await take_over(spec, preloaded) or await self.start_worker(spec)
        self._settings, arithmetic = settings, worker.info.arithmetic
        self._engine = engine = AsyncEngine(name, spec, worker, get_peer)
        self._stopping = asyncio.Event()
        timeout_s, began = settings.handover_timeout_s, time.monotonic()
        try:
            if peers and settings.hands_over:
                others = [*peers.compatible(arithmetic).values()]
                await engine.peer_connector.warm_up(others, timeout_s)
            await engine.warm_up_from_store(timeout_s - (time.monotonic() - began))
            await engine.compute_warm_prompts()
        except Exception:
            await engine.close()
            raise
        engine.running.add_done_callback(_exit_on_failure)
        if peers and timeout_s:
            self._handover = asyncio.create_task(self._hand_over_on_drain(peers, arithmetic))
        settle_heap()
        self._reported_at, self._reported_work_s = time.monotonic(), engine.core.counters().work_s

    async def generate(
        self, *, request: GenerationRequest, load: GatewayLoad, prefer: str | None = None
    ) -> AsyncIterator[EngineUpdate | RequestError]:
        """Only the router reads `prefer`. A refusal is yielded, since Serve logs a raised one."""
        try:
            async with aclosing(self._engine.generate(request, load)) as updates:
                async for update in updates:
                    yield update
        except RequestError as refusal:
            yield refusal

    async def feed(self, gateway: str, feed_id: str, *, peer: str) -> AsyncIterator[UpdateBatch]:
        """Only the router reads `peer`."""
        async with aclosing(self._engine.feed(gateway, feed_id)) as batches:
            async for batch in batches:
                yield batch

    async def serve_peer(self, method: str, *arguments: Any, peer: str) -> Any:
        """Call a method of this replica's PeerConnector. Only the router reads `peer`."""
        return await getattr(self._engine.peer_connector, method)(*arguments)

    async def renew_leases(self, renewal: LeaseRenewal, load: GatewayLoad, *, peer: str) -> None:
        """Only the router reads `peer`."""
        self._engine.renew_leases(renewal, load)

    async def ping(self) -> None:
        """For `start_router`, and to have Serve start an extra model's first replica."""

    async def save_to_store(self) -> None:
        """`warmroute serve` calls this before it stops Ray."""
        await self._engine.save_to_store(self._settings.handover_timeout_s)

    async def record_routing_stats(self) -> dict[str, Any]:
        return {"stats": self._engine.core.stats()}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        now, work_s = time.monotonic(), self._engine.core.counters().work_s
        compute = (work_s - self._reported_work_s) / max(now - self._reported_at, 1e-3)
        self._reported_at, self._reported_work_s = now, work_s
        return pressure_of(self._engine.core.load(), compute)._asdict()

    async def __del__(self) -> None:
        if handover := getattr(self, "_handover", None):
            self._stopping.set()
            # What the last requests have added is saved too, or all if the drain went unnoticed.
            await asyncio.gather(handover, self.save_to_store())
        if engine := getattr(self, "_engine", None):
            await engine.close()

    async def _hand_over_on_drain(self, peers: Peers, arithmetic: str) -> None:
        """Give hot prefixes to the other replicas and the store, once no new requests come here.

        Serve has no hook for the start of a drain, but routers then stop listing the replica. They
        also do for a moment when it is reconfigured, hence the loop.
        """
        while await peers.until_listed(self._stopping):
            await peers.until_listed(self._stopping, listed=False)
            targets = peers.compatible(arithmetic) if self._settings.hands_over else {}
            reported, timeout_s = (
                peers.view.cached_blocks_by_replica,
                self._settings.handover_timeout_s,
            )
            handing_over = self._engine.peer_connector.hand_over(targets, reported, timeout_s)
            await asyncio.gather(handing_over, self.save_to_store())


def _exit_on_failure(running: "asyncio.Task[None]") -> None:
    """Without its worker a replica is useless. Exiting has Serve replace it at once."""
    if not running.cancelled():
        logger.error("The engine has failed, so this replica exits.", exc_info=running.exception())
        os._exit(1)


class GatewayDeployment:
    def __init__(
        self,
        spec: ModelSpec,
        engines: DeploymentHandle[EngineDeployment],
        keys: KeyDigests,
        extras: Sequence[tuple[ExtraModel, DeploymentHandle[EngineDeployment]]] = (),
    ) -> None:
        self._spec, self._engines, self._keys = spec, engines, keys.or_from_environment()
        self._extras = extras

    def __serve_build_asgi_app__(self) -> ASGIApp:
        hide_torch()
        # Imported here, to keep transformers out of the engine replicas.
        from serve_app.client.ray_serve import RayServeClient
        from serve_app.http.app import Gateway
        from serve_app.models.ray_client import ExtraRayServeClient, MainModel
        from serve_app.models.renderers import make_renderers
        from serve_app.models.served_model import ModelBackend
        from serve_app.observability.aggregator_actor import ActorAggregator

        name = serve.get_replica_context().replica_id.unique_id
        renderers, unavailable = make_renderers(self._spec, [model for model, _ in self._extras])
        main = MainModel(self._engines, self._spec.settings.min_replicas)
        self._extra_clients = {
            model.name: ExtraRayServeClient(model, engines, main)
            for model, engines in self._extras
            if isinstance(model, ModelSpec)
        }
        clients = {self._spec.name: RayServeClient(self._engines), **self._extra_clients}
        backends = [
            ModelBackend(r, clients[r.spec.name], ActorAggregator(r.spec.name)) for r in renderers
        ]
        self._gateway = Gateway(name, backends, unavailable)
        settle_heap()
        return self._gateway.app(self._keys)

    async def report_start(self, model: str, error: str | None) -> None:
        """An extra model's replica calls this each second until it has started."""
        if client := self._extra_clients.get(model):
            client.on_report(error)

    async def drain(self) -> None:
        """`warmroute serve` calls this before it stops Ray."""
        await self._gateway.drain()
