"""The two classes that Serve runs."""

import asyncio
import gc
import os
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from replica.async_engine import AsyncEngine
from replica.errors import RequestError
from replica.executor.process import WorkerProcess
from replica.logger import logger
from replica.model_config.spec import ModelSpec
from replica.protocol.outputs import EngineUpdate
from replica.protocol.requests import GenerationRequest
from router.scaling import pressure_of
from serve_app.client.peers import Peers
from serve_app.http.auth import key_digest


class Engine:
    start_worker = WorkerProcess.start

    async def __init__(self, spec: ModelSpec) -> None:  # type: ignore[misc]
        name = serve.get_replica_context().replica_id.unique_id
        peers = Peers(name, spec.fingerprint) if spec.settings.has_peers else None
        worker, limit_s = await self.start_worker(spec), spec.settings.handover_timeout_s
        self._service = service = AsyncEngine(name, spec, worker, peers.named if peers else None)
        service.running.add_done_callback(_exit_on_failure)
        self._leaving = asyncio.Event()
        if peers and spec.settings.hands_over:
            await service.peer_connector.warm_up([*peers.alike().values()], limit_s)
            self._handing_over = asyncio.create_task(self._hand_over(peers, limit_s))
        await service.compute_warm_prompts()
        gc.freeze()  # a full collection of Ray's objects would hold up several steps
        self._sampled = time.monotonic(), service.engine.counters().work_s  # at the last report

    async def generate(
        self, *, request: GenerationRequest, prefer: str | None = None
    ) -> AsyncIterator[EngineUpdate | RequestError]:
        """`prefer` is for the router. A refusal is yielded, since Serve would log a raised one."""
        try:
            async with aclosing(self._service.generate(request)) as updates:
                async for update in updates:
                    yield update
        except RequestError as refusal:
            yield refusal

    async def serve_peer(self, method: str, *arguments: Any, peer: str) -> Any:
        """A call of the `Peer` protocol. `peer` is for the router."""
        return await getattr(self._service.peer_connector, method)(*arguments)

    async def ping(self) -> None:
        """Any call makes the caller's handle create its router."""

    async def record_routing_stats(self) -> dict[str, Any]:
        return {"stats": self._service.engine.stats()}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        engine, (then, done_s) = self._service.engine, self._sampled
        self._sampled = now, work_s = time.monotonic(), engine.counters().work_s
        return pressure_of(engine.load(), (work_s - done_s) / max(now - then, 1e-3))._asdict()

    async def __del__(self) -> None:
        if handing_over := getattr(self, "_handing_over", None):
            self._leaving.set()
            await handing_over
        if service := getattr(self, "_service", None):
            await service.close()

    async def _hand_over(self, peers: Peers, limit_s: float) -> None:
        """It begins with the drain, since new requests go to the others from then on.

        Serve has no hook for that, but the replica leaves the routers, as it does for a moment
        when it is reconfigured.
        """
        while await peers.until_listed(self._leaving):
            await peers.until_listed(self._leaving, listed=False)
            await self._service.peer_connector.hand_over(peers.alike(), peers.view.holds, limit_s)


def _exit_on_failure(running: "asyncio.Task[None]") -> None:
    """Without its worker a replica is useless. Exiting has Serve replace it at once."""
    if not running.cancelled():
        logger.error("The engine has failed, so this replica exits.", exc_info=running.exception())
        os._exit(1)


class Gateway:
    def __init__(
        self, spec: ModelSpec, engines: DeploymentHandle[Engine], digest: bytes | None
    ) -> None:
        # The builder may have run on another node, without this one's environment.
        self._spec, self._engines, self._digest = spec, engines, digest or key_digest()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        from serve_app.http.app import create_app  # here, to keep transformers out of the engines

        name = serve.get_replica_context().replica_id.unique_id
        return create_app(name, self._spec, self._engines, self._digest)
