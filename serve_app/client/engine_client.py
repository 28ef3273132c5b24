"""The gateway's one interface to its engines: over Ray Serve, or in this process."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from replica.protocol.block_hashes import BlockHash, CachedCounts
from replica.protocol.outputs import EngineUpdate, GatewayLoad
from replica.protocol.requests import GenerationRequest, LeaseRenewal
from router.view import FleetView


class EngineLostError(Exception):
    """The replica, or its worker, died under a request. Another may take it."""


class EngineClient(Protocol):
    view: FleetView  # the replicas that can take requests, with their loads and caches
    start_error: str | None  # why its replicas fail to start, if that is known

    async def run(self) -> None:
        """Background work that keeps `view` up to date. It is cancelled when the gateway stops."""

    def generate(
        self, request: GenerationRequest, load: GatewayLoad, prefer: str | None
    ) -> AsyncGenerator[EngineUpdate]:
        """Route a request, to the replica `prefer` if it can take it, and yield its updates.

        It waits while no replica is running. Closing the generator aborts the request. It raises
        RequestError for a refusal, EngineLostError, or ApiError if replicas cannot start.
        """

    async def renew_leases(self, replica: str, renewal: LeaseRenewal, load: GatewayLoad) -> None:
        """Return once the replica has taken the renewal, or raise EngineLostError."""

    async def count_cached(self, replica: str, hashes: Sequence[BlockHash]) -> CachedCounts:
        """It raises EngineLostError if the replica does not answer."""

    async def count_in_store(self, replica: str, hashes: Sequence[BlockHash]) -> int:
        """How many leading blocks the KV store has now, as the replica finds by asking it.

        It is 0 with no store, or if that has not answered in a second. It raises EngineLostError
        if the replica does not answer.
        """
