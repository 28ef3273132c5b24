"""An engine replica's calls to the others, which go through a Serve handle of its own."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError

from replica.protocol.block_hashes import BlockHash, CachedCounts, CachedPrefix
from router.adapter import view_of

_POLL_S = 0.1


class RemotePeer:
    def __init__(self, handle: Any, name: str) -> None:
        self._handle, self._name = handle, name

    async def hot_prefixes(self, fingerprint: str, max_blocks: int) -> list[CachedPrefix]:
        return list(await self._call("hot_prefixes", fingerprint, max_blocks))

    async def read(self, fingerprint: str, hashes: Sequence[BlockHash]) -> bytes:
        return bytes(await self._call("read", fingerprint, hashes))

    async def write(self, fingerprint: str, prefix: CachedPrefix, start: int, data: bytes) -> int:
        return int(await self._call("write", fingerprint, prefix, start, data))

    async def stored(self, hashes: Sequence[BlockHash]) -> CachedCounts:
        blocks, on_host = await self._call("stored", hashes)
        return blocks, on_host

    async def in_store(self, hashes: Sequence[BlockHash]) -> int:
        return int(await self._call("in_store", hashes))

    async def _call(self, method: str, *arguments: Any) -> Any:
        if self._name not in view_of(self._handle).names():
            raise ConnectionError(f"the replica {self._name} has left")
        response = self._handle.remote(method, *arguments, peer=self._name)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise


class Peers:
    def __init__(self, name: str, fingerprint: str) -> None:
        context = serve.get_replica_context()
        engines = serve.get_deployment_handle(context.deployment, context.app_name)
        self._handle = engines.options(method_name="serve_peer")
        self._name, self._fingerprint, self.view = name, fingerprint, view_of(engines)
        self._starting_router = asyncio.create_task(start_router(engines))

    def get(self, name: str) -> RemotePeer:
        return RemotePeer(self._handle, name)

    def compatible(self, arithmetic: str) -> dict[str, RemotePeer]:
        """The other replicas whose KV blocks this one can use, the emptiest first."""
        others = [
            (stats.load.used_blocks + stats.load.cached_blocks, name)
            for name, stats in self.view.snapshot().items()
            if name != self._name
            and (stats.fingerprint, stats.arithmetic) == (self._fingerprint, arithmetic)
        ]
        return {name: self.get(name) for _, name in sorted(others)}

    async def until_listed(self, stopping: asyncio.Event, listed: bool = True) -> bool:
        """Wait until routers list this replica, or do not. Return False if it is `stopping`."""
        while (self._name in self.view.names()) != listed and not stopping.is_set():
            await asyncio.sleep(_POLL_S)
        return not stopping.is_set()


async def start_router(engines: Any) -> None:
    """Make a first call, at which Serve creates the handle's router, and so fills the FleetView.

    Unlike other calls, a broadcast does not wake a fleet that has scaled to zero.
    """
    with suppress(DeploymentUnavailableError, TimeoutError):
        await engines.broadcast("ping").results_async(timeout_s=5, return_exceptions=True)
