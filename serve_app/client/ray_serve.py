"""The EngineClient for a fleet: it calls through a Serve handle, and so through PrefixRouter."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from replica.errors import RequestError, WorkerError
from replica.protocol.block_hashes import BlockHash, CachedCounts
from replica.protocol.outputs import EngineUpdate, GatewayLoad, UpdateBatch
from replica.protocol.requests import GenerationRequest, LeaseRenewal
from router.adapter import view_of
from serve_app.client.engine_client import EngineLostError
from serve_app.client.feeds import Feeds
from serve_app.client.peers import RemotePeer, start_router
from serve_app.http.errors import ApiError


class RayServeClient:
    def __init__(self, engines: DeploymentHandle[Any]) -> None:
        """`engines` is a handle on `deployments.EngineDeployment`."""
        self._engines, self.view = engines, view_of(engines)
        self._generate = engines.options(method_name="generate", stream=True)
        self._serve_peer = engines.options(method_name="serve_peer")
        self._renew_leases = engines.options(method_name="renew_leases")
        self._feed = engines.options(method_name="feed", stream=True)
        self._feeds = Feeds(self._open_feed, self.view)
        self.start_error: str | None = None

    async def run(self) -> None:
        await start_router(self._engines)

    def generate(
        self, request: GenerationRequest, load: GatewayLoad, prefer: str | None
    ) -> AsyncGenerator[EngineUpdate]:
        own_call = _stream(self._generate, request=request, load=load, prefer=prefer)
        return self._feeds.updates(request, own_call)

    def _open_feed(self, replica: str, gateway: str, feed_id: str) -> AsyncGenerator[UpdateBatch]:
        return _stream(self._feed, gateway=gateway, feed_id=feed_id, peer=replica)

    async def renew_leases(self, replica: str, renewal: LeaseRenewal, load: GatewayLoad) -> None:
        response: Any = None
        try:
            await (response := self._renew_leases.remote(renewal, load, peer=replica))
        except (RayError, RayServeException) as error:
            raise EngineLostError from error
        finally:
            if response is not None:
                response.cancel()

    async def count_cached(self, replica: str, hashes: Sequence[BlockHash]) -> CachedCounts:
        try:
            return await RemotePeer(self._serve_peer, replica).stored(hashes)
        except (RayError, RayServeException, ConnectionError) as error:
            raise EngineLostError from error

    async def count_in_store(self, replica: str, hashes: Sequence[BlockHash]) -> int:
        try:
            return await RemotePeer(self._serve_peer, replica).in_store(hashes)
        except (RayError, RayServeException, ConnectionError) as error:
            raise EngineLostError from error


async def _stream(method: DeploymentHandle[Any], **arguments: Any) -> AsyncGenerator[Any]:
    """The messages of a streaming call. Closing the generator cancels the call."""
    stream: Any = None
    message = None
    try:
        stream = method.remote(**arguments)
        async for message in stream:
            if isinstance(message, RequestError):
                raise message
            yield message
    except (RayActorError, WorkerError) as error:
        raise EngineLostError from error
    except DeploymentUnavailableError:
        reason = "The replicas fail to start. `serve status` gives the reason."
        raise ApiError(503, reason, code="replicas_failed") from None
    finally:
        if stream is not None:
            stream.cancel()
            if message is None:
                _cancel_if_just_routed(stream)


def _cancel_if_just_routed(stream: Any) -> None:
    """Serve's `cancel` misses a call that has been routed, but that its caller has yet to read.

    Starting a read, and cancelling that, does reach it.
    """

    async def read() -> None:
        with suppress(Exception):
            await anext(stream)

    asyncio.get_running_loop().call_soon(asyncio.create_task(read()).cancel)
