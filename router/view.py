"""One gateway's view of the fleet: the replicas' reports, plus its own picks since then."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

from replica.protocol import Load, Request, Stats, landmarks
from router.ranking import Candidate, Demand, is_new_prefix, rank

_PICK_LIFETIME_S = 30  # in case nothing more is ever heard of a request


@dataclass
class _Pick:
    time: float
    keys: list[int]
    uncached: int
    streams: int
    accepted: int | None = None  # the first version of the replica's load that includes it


@dataclass
class _Replica:
    stats: Stats
    load: Load  # the newest known, which may have come on a stream
    placed_at: float = -np.inf
    picks: dict[str, _Pick] = field(default_factory=dict)
    picked_keys: Counter[int] = field(default_factory=Counter)

    def drop_pick(self, request_id: str) -> None:
        if pick := self.picks.pop(request_id, None):
            for key in pick.keys:
                self.picked_keys[key] -= 1
                if not self.picked_keys[key]:
                    del self.picked_keys[key]

    def take_load(self, load: Load) -> None:
        if load.version > self.load.version:
            self.load = load

    def hit_blocks(self, depths: dict[int, int], keys: NDArray[np.uint64]) -> int:
        summary, deepest = np.frombuffer(self.stats.summary, "<u8"), 0
        if len(summary):
            found = keys[summary.take(summary.searchsorted(keys), mode="clip") == keys]
            deepest = depths[int(found[-1])] if len(found) else 0
        return max([deepest, *(depths[key] for key in self.picked_keys.keys() & depths.keys())])

    def as_candidate(self, name: str, hit_blocks: int) -> Candidate:
        load, size = self.load, self.stats.block_size
        unseen = [pick for pick in self.picks.values() if pick.accepted is None]
        coming = sum(pick.uncached for pick in unseen)
        return Candidate(
            id=name,
            hit=hit_blocks * size,
            queued_prefill=load.prefill_tokens + coming,
            streams=load.running + load.waiting + sum(pick.streams for pick in unseen),
            held=(load.used_blocks + load.cached_blocks) * size + coming,
            capacity=load.total_blocks * size,
            hardware=self.stats.hardware,
            token_s=load.token_s,
            placed_at=self.placed_at,
        )


class FleetView:
    """Serve's router thread and the gateway's event loop both use it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._replicas: dict[str, _Replica] = {}
        self._turns = count()

    def update(self, reports: Mapping[str, Stats]) -> None:
        """Take the stats of all replicas that can be sent requests."""
        with self._lock:
            known, expired = self._replicas, self._clock() - _PICK_LIFETIME_S
            self._replicas = {n: known.get(n) or _Replica(s, s.load) for n, s in reports.items()}
            for name, replica in self._replicas.items():
                replica.stats = stats = reports[name]
                replica.take_load(stats.load)
                for request_id, pick in list(replica.picks.items()):
                    shown = pick.accepted is not None and pick.accepted <= stats.load.version
                    if shown or pick.time < expired:
                        replica.drop_pick(request_id)

    def choose(self, request: Request, among: set[str], policy: str) -> list[str]:
        """Rank the replicas that can serve a request, and count it against the first."""
        depths = landmarks(request.hashes)
        keys = np.fromiter(depths, np.uint64)
        length = len(request.prompt) + max(map(len, request.outputs.values()))
        demand = Demand(length, request.sampling.max_tokens, next(reversed(depths), 0))
        self.withdraw(request.id)  # Serve asks again when its first choice was full
        with self._lock:
            candidates = [
                replica.as_candidate(name, replica.hit_blocks(depths, keys))
                for name, replica in sorted(self._replicas.items())
                if name in among and replica.stats.fingerprint == request.fingerprint
            ]
            if not candidates:
                return []
            if policy == "round_robin":
                turn = next(self._turns) % len(candidates)
                ranked = candidates[turn:] + candidates[:turn]
            else:
                ranked = rank(demand, candidates)
            best, now = self._replicas[ranked[0].id], self._clock()
            uncached = length - ranked[0].hit
            best.picks[request.id] = _Pick(now, list(depths), uncached, len(request.outputs))
            best.picked_keys.update(depths.keys())
            if is_new_prefix(demand, ranked[0]):
                best.placed_at = now
        return [candidate.id for candidate in ranked]

    def observe(self, request_id: str, name: str, load: Load) -> None:
        """Take the load that came with an update of a request's stream."""
        with self._lock:
            if replica := self._replicas.get(name):
                replica.take_load(load)
                if (pick := replica.picks.get(request_id)) and pick.accepted is None:
                    pick.accepted = load.version

    def withdraw(self, request_id: str) -> None:
        """Forget a pick that its replica has not accepted."""
        with self._lock:
            for replica in self._replicas.values():
                if (pick := replica.picks.get(request_id)) and pick.accepted is None:
                    replica.drop_pick(request_id)

    def snapshot(self) -> dict[str, Stats]:
        with self._lock:
            return {n: r.stats._replace(load=r.load) for n, r in sorted(self._replicas.items())}


@cache
def gateway_view() -> FleetView:
    """Serve gives no handle on its router, so the router and the gateway meet here."""
    return FleetView()
