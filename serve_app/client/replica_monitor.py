"""Tells the replicas which requests this gateway still listens to, and gives up the silent ones.

A lost cancel, a frozen process and a machine without power close no connection. So each side
keeps telling the other that it is there.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context

from replica.logger import logger
from replica.protocol.outputs import GatewayLoad
from replica.protocol.requests import (
    GenerationRequest,
    HeldRequests,
    Lease,
    LeaseRenewal,
    SessionEnd,
)
from serve_app.client.attempt_state import AttemptState
from serve_app.client.chunk_timer import ChunkTimer
from serve_app.client.engine_client import EngineClient, EngineLostError

_PERIOD_S = 1.0
# Rounds are counted, not seconds, so that a pause of this process is not blamed on a replica.
_SILENT_ROUNDS = 5
_ACCEPTED_WITHIN_S = 2


class ReplicaMonitor:
    def __init__(self, gateway: str, client: EngineClient) -> None:
        self._gateway, self._client, self._view = gateway, client, client.view
        self._attempts: dict[int, AttemptState] = {}  # by the number of their lease
        self._num_leases = 0
        self._told: dict[str, LeaseRenewal] = {}  # the last that each replica was sent
        self._renewals: dict[str, asyncio.Task[None]] = {}  # the calls that carry those
        self._versions: dict[str, int] = {}  # of each replica's load, at the last round
        self._silence = Counter[str]()  # rounds for which a replica has owed a sign of life
        self._present: set[str] = set()
        self._last_left_at = 0.0
        self._requests = Counter[str]()  # the attempts of each client's request
        self._session_ends = defaultdict[str, list[SessionEnd]](list)  # for each one's next renewal
        self._held_blocks: dict[str, int] = {}  # by request
        self.chunk_timer = ChunkTimer()

    @property
    def load(self) -> GatewayLoad:
        """It goes to the replicas with each request and each renewal."""
        return GatewayLoad(len(self._requests), self.chunk_timer.chunk_s)

    @contextmanager
    def lease(self, attempt: AttemptState) -> Iterator[Lease]:
        """Watch an attempt. Once the block ends, a replica that still runs it will drop it."""
        number, self._num_leases = self._num_leases, self._num_leases + 1
        self._attempts[number] = attempt
        self._requests[request_id := attempt.request_state.id] += 1
        try:
            yield Lease(self._gateway, number)
        finally:
            del self._attempts[number]
            self._requests[request_id] -= 1
            if not self._requests[request_id]:
                del self._requests[request_id]

    @contextmanager
    def holding(self, request: GenerationRequest) -> Iterator[None]:
        """Count a request as held back. Replicas pass that on to the autoscaler."""
        self._held_blocks[request.id] = len(request.hashes)
        try:
            yield
        finally:
            del self._held_blocks[request.id]

    def tell(self, ends: Iterable[tuple[str, SessionEnd]]) -> None:
        """Pass these on to their replicas. One that is lost only makes a session count longer."""
        for replica, end in ends:
            self._session_ends[replica].append(end)

    def heard_from(self, replica: str) -> None:
        self._silence.pop(replica, None)

    async def run(self) -> None:
        try:
            while True:
                self._count_silence()
                self._renew_leases()
                self._track_membership()
                self._interrupt_lost_attempts()
                await asyncio.sleep(_PERIOD_S)
        finally:
            for renewal in self._renewals.values():
                renewal.cancel()

    def _count_silence(self) -> None:
        """A sign of life is an update on a stream, an answer to a renewal, or a newer load.

        A draining replica can give only the first, and a full one all but the second.
        """
        versions = {name: load.version for name, load in self._view.loads().items()}
        owing = {name for name, renewal in self._renewals.items() if not renewal.done()}
        owing |= {attempt.replica for attempt in self._attempts.values() if attempt.replica}
        moved = {name for name in versions if versions[name] != self._versions.get(name)}
        self._versions = versions
        self._silence = Counter({name: self._silence[name] + 1 for name in owing - moved})
        self._view.set_silent({name for name in versions if self._is_silent(name)})

    def _is_silent(self, replica: str) -> bool:
        return self._silence[replica] >= _SILENT_ROUNDS

    def _renew_leases(self) -> None:
        loads = self._view.loads()
        for name in self._renewals.keys() - loads.keys():
            self._renewals.pop(name).cancel()
            del self._told[name]
        blocks, replicas = self._held_blocks.values(), max(1, len(loads))
        held = HeldRequests(len(blocks) / replicas, sum(blocks) / replicas)
        renewal = LeaseRenewal(
            self._gateway, self._num_leases, frozenset(self._attempts), held=held
        )
        ends, self._session_ends = self._session_ends, defaultdict(list)
        for name, load in loads.items():
            in_flight = name in self._renewals and not self._renewals[name].done()
            needed = (
                self._attempts or load.running or load.waiting or self._told.get(name) != renewal
            )
            if needed and not in_flight:
                self._told[name] = renewal
                # In an empty context, Serve gives each call an id of its own.
                renewing = self._renew(name, renewal._replace(session_ends=tuple(ends[name])))
                self._renewals[name] = asyncio.create_task(renewing, context=Context())

    async def _renew(self, replica: str, renewal: LeaseRenewal) -> None:
        with suppress(EngineLostError):
            await self._client.renew_leases(replica, renewal, self.load)
            self.heard_from(replica)

    def _track_membership(self) -> None:
        """Log the replicas that have come or gone, and note when the last one went."""
        present = self._view.names()
        for name in sorted(present ^ self._present):
            event = "joined" if name in present else "silent" if name in self._versions else "left"
            logger.info(f"replica id={name} event={event} replicas={len(present)}")
        if self._present - present:
            self._last_left_at = time.monotonic()
        self._present = present

    def _interrupt_lost_attempts(self) -> None:
        # Until a replica accepts an attempt, it may have gone to any that has since left.
        lost_if_sent_by = min(self._last_left_at, time.monotonic() - _ACCEPTED_WITHIN_S)
        for attempt in self._attempts.values():
            replica = attempt.replica
            if self._is_silent(replica) if replica else attempt.sent_at < lost_if_sent_by:
                attempt.interrupt()
