"""The two classes that Serve runs."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from replica.errors import RequestError
from replica.model.spec import ModelSpec
from replica.protocol import Request, Update
from replica.service import EngineService
from replica.worker.process import WorkerProcess
from router.scaling import pressure_of
from serve_app.access import key_digest

logger = logging.getLogger("ray.serve")


class Engine:
    start_worker = WorkerProcess.start

    async def __init__(self, spec: ModelSpec) -> None:  # type: ignore[misc]
        name = serve.get_replica_context().replica_id.unique_id
        self._service = EngineService(name, spec, await self.start_worker(spec))
        self._service.running.add_done_callback(_exit_on_failure)
        self._sampled = time.monotonic(), 0.0  # and the engine's seconds of work by then

    async def generate(
        self, *, request: Request, prefer: str | None = None
    ) -> AsyncIterator[Update | RequestError]:
        """`prefer` is for the router. A refusal is yielded, since Serve would log a raised one."""
        try:
            async with aclosing(self._service.generate(request)) as updates:
                async for update in updates:
                    yield update
        except RequestError as refusal:
            yield refusal

    async def ping(self) -> None:
        """Any call makes the caller's handle create its router."""

    async def record_routing_stats(self) -> dict[str, Any]:
        return {"stats": self._service.stats()}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        engine, (then, done_s) = self._service.engine, self._sampled
        self._sampled = now, work_s = time.monotonic(), engine.totals().work_s
        return pressure_of(engine.load(), (work_s - done_s) / max(now - then, 1e-3))._asdict()

    async def __del__(self) -> None:
        if service := getattr(self, "_service", None):
            await service.close()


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
        from serve_app.routes import create_app  # here, to keep transformers out of the engines

        name = serve.get_replica_context().replica_id.unique_id
        return create_app(name, self._spec, self._engines, self._digest)
