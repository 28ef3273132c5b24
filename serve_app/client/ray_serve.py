"""The EngineClient for a fleet: it calls through a Serve handle, and so through PrefixRouter."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from replica.errors import RequestError, WorkerError
from replica.protocol.block_hashes import BlockHash
from replica.protocol.outputs import EngineUpdate
from replica.protocol.requests import GenerationRequest
from router.adapter import view_of
from serve_app.client.engine_client import EngineLostError
from serve_app.client.peers import RemotePeer, start_router
from serve_app.http.errors import ApiError


class RayServeClient:
    def __init__(self, engines: DeploymentHandle[Any]) -> None:
        """`engines` is a handle on `deployments.EngineDeployment`."""
        self._engines, self.view = engines, view_of(engines)
        self._generate = engines.options(method_name="generate", stream=True)
        self._serve_peer = engines.options(method_name="serve_peer")

    async def run(self) -> None:
        await start_router(self._engines)

    async def generate(
        self, request: GenerationRequest, prefer: str | None
    ) -> AsyncGenerator[EngineUpdate]:
        stream: Any = None
        try:
            stream = self._generate.remote(request=request, prefer=prefer)
            async for update in stream:
                if isinstance(update, RequestError):
                    raise update
                yield update
        except (RayActorError, WorkerError) as error:
            raise EngineLostError from error
        except DeploymentUnavailableError:
            reason = "The replicas fail to start. `serve status` gives the reason."
            raise ApiError(503, reason, code="replicas_failed") from None
        finally:
            if stream is not None:
                stream.cancel()

    async def count_cached(self, replica: str, hashes: Sequence[BlockHash]) -> tuple[int, int]:
        try:
            return await RemotePeer(self._serve_peer, replica).stored(hashes)
        except (RayError, RayServeException, ConnectionError) as error:
            raise EngineLostError from error
