"""One gateway's view of the fleet: the replicas' reports, plus its own picks since then."""

import math
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias

from replica.protocol.block_hashes import BlockHash
from replica.protocol.costs import TEMPLATE_TOKENS, is_new_prefix, prefill_work
from replica.protocol.requests import GenerationRequest, PrefixHolder
from replica.protocol.stats import EngineLoad, EngineStats
from router.index import Index
from router.ranking import Candidate, Demand, copy_pays, costs, rank

_PICK_LIFETIME_S = 30  # in case nothing more is ever heard of a request
_KEY_BLOCKS = 4  # the leading blocks that name a prefix: past the template, before the question
_MOVE_AFTER_S = 1.0
_OFFER_GAP_S = 0.05  # enough for a moved request to show as a pick

# Why a request went where it did: no replica had more of it, none had any, or for less waiting.
RoutingDecision: TypeAlias = Literal["prefix", "new", "load", "round_robin"]


class Prospect(NamedTuple):
    """A replica, for a request that is not being sent. Sizes are in tokens."""

    id: str
    hit: int
    on_host: int
    copied: int  # what it would have after a copy from a peer, if it would make one
    cost_s: float


@dataclass
class _Pick:
    time: float
    keys: list[int]
    uncached: int
    work: float
    streams: int
    decision: RoutingDecision
    accepted: int | None = None  # the first version of the replica's load that includes it


@dataclass
class _Replica:
    stats: EngineStats
    load: EngineLoad  # the newest known, which may have come on a stream
    placed_at: float = -math.inf  # by this gateway
    offered_at: float = -math.inf
    picks: dict[str, _Pick] = field(default_factory=dict)
    picked_keys: Counter[int] = field(default_factory=Counter)

    def drop_pick(self, request_id: str) -> None:
        if pick := self.picks.pop(request_id, None):
            for key in pick.keys:
                self.picked_keys[key] -= 1
                if not self.picked_keys[key]:
                    del self.picked_keys[key]

    def take_load(self, load: EngineLoad) -> None:
        if load.version > self.load.version:
            self.load = load

    def picked_blocks(self, keys: list[int], depths: dict[int, int]) -> int:
        """How far along a chain this gateway's picks reach."""
        picked = self.picked_keys
        if not keys or keys[0] not in picked:
            return 0
        found = bisect_left(keys, True, key=lambda key: key not in picked)
        return depths[keys[found - 1]]

    def as_candidate(self, name: str, blocks: int, device_blocks: int) -> Candidate:
        load, stats, size = self.load, self.stats, self.stats.block_size
        work, streams, coming = (
            load.pending_prefill_work,
            load.running + load.waiting - load.streams_ahead,
            0,
        )
        for pick in self.picks.values():
            if pick.accepted is None:
                work, streams, coming = (
                    work + pick.work,
                    streams + pick.streams,
                    coming + pick.uncached,
                )
        return Candidate(
            name,
            hit=blocks * size,
            queued_prefill=work,
            streams=streams,
            held=(load.used_blocks + load.cached_blocks + load.host_cached_blocks) * size + coming,
            capacity=(load.total_blocks + load.host_blocks) * size,
            hardware=stats.hardware,
            token_s=load.token_s,
            placed_at=max(self.placed_at, load.placed_at),
            on_host=(blocks - device_blocks) * size,
            room=(load.total_blocks - load.used_blocks - load.waiting_blocks) * size - coming,
            copy_s=load.copy_token_s,
            crossover=stats.crossover,
        )


class FleetView:
    """Serve's router thread and the gateway's event loop both use it."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._replicas: dict[str, _Replica] = {}
        self._turn = 0
        self._indexed: Index | None = None

    def update(self, reports: Mapping[str, EngineStats | None]) -> None:
        """Take the stats of all replicas that can be sent requests.

        A controller that has just restarted has none for them, and the last ones then stand.
        """
        with self._lock:
            known, expired = self._replicas, self._clock() - _PICK_LIFETIME_S
            self._replicas = {name: known[name] for name in reports if name in known}
            for name, stats in reports.items():
                if stats is None:
                    continue
                replica = self._replicas.setdefault(name, _Replica(stats, stats.load))
                replica.stats = stats
                replica.take_load(stats.load)
                for request_id, pick in list(replica.picks.items()):
                    shown = pick.accepted is not None and pick.accepted <= stats.load.version
                    if shown or pick.time < expired:
                        replica.drop_pick(request_id)
            self._replicas = dict(sorted(self._replicas.items()))
            # Now if requests are being routed, so that none waits for it.
            routing, self._indexed = self._indexed and self._indexed.used, None
            if routing:
                self._index()

    def holder(self, request: GenerationRequest) -> PrefixHolder | None:
        """The replica that has reported most of a prompt, for another to copy it from."""
        with self._lock:
            blocks = self._index().find(request.hashes).blocks
            holders = [
                (count, -replica.load.pending_prefill_work, name)
                for (name, replica), count in zip(self._replicas.items(), blocks, strict=True)
                if count and replica.stats.fingerprint == request.fingerprint
            ]
        return PrefixHolder(max(holders)[2], max(holders)[0]) if holders else None

    def holds(self, hashes: Sequence[BlockHash]) -> dict[str, int]:
        """The leading blocks that each replica has reported."""
        with self._lock:
            return dict(zip(self._replicas, self._index().find(hashes).blocks, strict=True))

    def hits(self, request: GenerationRequest) -> dict[str, int]:
        """The leading tokens that each replica has, or has been sent."""
        with self._lock:
            return {candidate.id: candidate.hit for candidate in self._candidates(request)}

    def foresee(
        self, request: GenerationRequest, policy: str, copies: bool
    ) -> tuple[list[Prospect], RoutingDecision | None]:
        """What `choose` would do, without counting it."""
        if copies and policy == "prefix":
            request = replace(request, holder=self.holder(request))
        with self._lock:
            if not (candidates := self._candidates(request)):
                return [], None
            demand = self._demand(request)
            ranked, seconds = self._rank(demand, candidates, policy), costs(demand, candidates)
        prospects = [
            Prospect(c.id, c.hit, c.on_host, demand.held * copy_pays(demand, c), seconds[c.id])
            for c in ranked
        ]
        return prospects, _decision(ranked, policy)

    def choose(
        self, request: GenerationRequest, among: set[str], policy: str, prefer: str | None = None
    ) -> list[str]:
        """Rank the replicas that can serve a request, and count it against the first."""
        self.withdraw(request.id)  # Serve asks again when its first choice was full
        with self._lock:
            depths, length = self._index().find(request.hashes).summary_keys, _length(request)
            candidates = [c for c in self._candidates(request) if c.id in among]
            if not candidates:
                return []
            ranked = self._rank(self._demand(request), candidates, policy)
            self._turn += 1
            if prefer:
                ranked.sort(key=lambda candidate: candidate.id != prefer)
            best, now, hit = self._replicas[ranked[0].id], self._clock(), ranked[0].hit
            decision = _decision(ranked, policy)
            work = prefill_work(hit, length, best.stats.crossover)
            best.picks[request.id] = _Pick(
                now, list(depths), length - hit, work, len(request.outputs), decision
            )
            best.picked_keys.update(depths.keys())
            if is_new_prefix(length, hit):
                best.placed_at = now
        return [candidate.id for candidate in ranked]

    def idle_replica(
        self, request: GenerationRequest, queued_at: str, waited_s: float
    ) -> str | None:
        """A replica with no queue, once a request has waited longer than moving there would cost.

        This is how a backlog reaches the replica that was started for it.
        """
        with self._lock:
            now = self._clock()
            idle = {
                name
                for name, replica in self._replicas.items()
                if name != queued_at
                and not replica.load.waiting
                and now - replica.offered_at > _OFFER_GAP_S
                and all(pick.accepted is not None for pick in replica.picks.values())
            }
            if not idle or waited_s < _MOVE_AFTER_S:
                return None
            for there in self._candidates(request):
                tokens = there.queued_prefill + 2 * (_length(request) - there.hit)
                if there.id in idle and tokens * there.token_s < waited_s:
                    self._replicas[there.id].offered_at = now
                    return there.id
        return None

    def accept(self, request_id: str, name: str, load: EngineLoad) -> RoutingDecision:
        """Take a replica's first update of a request. Return why it went there."""
        decision: RoutingDecision = "load"  # if the first choice was full
        with self._lock:
            if (replica := self._replicas.get(name)) and (pick := replica.picks.get(request_id)):
                pick.accepted, decision = load.version, pick.decision
        self.observe(name, load)
        self.withdraw(request_id)
        return decision

    def observe(self, name: str, load: EngineLoad) -> None:
        """Take the load that came with an update of a stream."""
        with self._lock:
            if replica := self._replicas.get(name):
                replica.take_load(load)

    def cancel(self, name: str, streams: int) -> None:
        """Stop counting streams that this gateway has left, as at the end of a tool call.

        The caller's next turn would otherwise meet its own last one until the next report.
        """
        with self._lock:
            if replica := self._replicas.get(name):
                left = max(0, replica.load.running - streams)
                replica.load = replica.load._replace(
                    running=left, streams_ahead=min(left, replica.load.streams_ahead)
                )

    def withdraw(self, request_id: str) -> None:
        """Forget a pick that its replica has not accepted."""
        with self._lock:
            for replica in self._replicas.values():
                if (pick := replica.picks.get(request_id)) and pick.accepted is None:
                    replica.drop_pick(request_id)

    def names(self) -> set[str]:
        with self._lock:
            return set(self._replicas)

    def snapshot(self) -> dict[str, EngineStats]:
        with self._lock:
            return {n: r.stats._replace(load=r.load) for n, r in self._replicas.items()}

    def _index(self) -> Index:
        self._indexed = self._indexed or Index([r.stats for r in self._replicas.values()])
        return self._indexed

    def _candidates(self, request: GenerationRequest) -> list[Candidate]:
        depths, *found = self._index().find(request.hashes)
        keys, candidates = list(depths), []
        reported = zip(self._replicas.items(), *found, strict=True)
        for (name, replica), blocks, on_device in reported:
            if replica.stats.tokenizer_fingerprint == request.tokenizer_fingerprint:
                picked = replica.picked_blocks(keys, depths)
                candidates.append(
                    replica.as_candidate(name, max(blocks, picked), max(on_device, picked))
                )
        return candidates

    def _demand(self, request: GenerationRequest) -> Demand:
        key = [0, *islice(self._index().find(request.hashes).summary_keys, _KEY_BLOCKS)][-1]
        holder = request.holder
        replica = holder and self._replicas.get(holder.replica)
        held = holder.blocks * replica.stats.block_size if holder and replica else 0
        return Demand(_length(request), request.sampling.max_tokens, key, held)

    def _rank(self, demand: Demand, candidates: list[Candidate], policy: str) -> list[Candidate]:
        if policy != "round_robin":
            return rank(demand, candidates)
        turn = self._turn % len(candidates)
        return candidates[turn:] + candidates[:turn]


def _length(request: GenerationRequest) -> int:
    return len(request.prompt) + max(map(len, request.outputs.values()))


def _decision(ranked: list[Candidate], policy: str) -> RoutingDecision:
    if policy == "round_robin":
        return "round_robin"
    longest = max(candidate.hit for candidate in ranked)
    if longest <= TEMPLATE_TOKENS:
        return "new"
    return "prefix" if ranked[0].hit == longest else "load"
