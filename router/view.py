"""One gateway's view of the fleet: replicas' reports, plus the requests it has routed since."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

from replica.protocol.block_hashes import BlockHash
from replica.protocol.costs import is_new_prefix, prefill_work
from replica.protocol.requests import GenerationRequest, PrefixHolder, SessionEnd
from replica.protocol.stats import EngineLoad, EngineStats
from router.admission import admitting
from router.decisions import ReplicaEstimate, decision_of, estimates, order
from router.index import PrefixIndex
from router.ranking import Candidate, RoutingRequest, rank
from router.replica_state import Assignment, ReplicaState, RoutingDecision
from router.sessions import Sessions
from router.shares import claims, is_within_share

_ASSIGNMENT_TTL_S = 30  # in case nothing more is ever heard of a request
_KEY_BLOCKS = 4  # the leading blocks that identify a prefix: past the template, before the question
_REROUTE_AFTER_S = 1.0  # the least wait before a queued request is rerouted
_REROUTE_GAP_S = 0.05  # enough for a rerouted request to show as an assignment


class FleetView:
    """Thread-safe: Serve's router thread and the gateway's event loop both use it."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._replicas: dict[str, ReplicaState] = {}
        self._silent: set[str] = set()  # listed by Serve, but given up by this gateway
        self._claims: dict[str, set[str]] = {}
        self._turn = 0
        self._sessions = Sessions()
        self._cached_index: PrefixIndex | None = None

    def update(self, reports: Mapping[str, EngineStats | None]) -> None:
        """Take the stats of all replicas that can be sent requests.

        A Serve controller that has just restarted reports None, and the last stats are then kept.
        """
        with self._lock:
            known, expired = self._replicas, self._clock() - _ASSIGNMENT_TTL_S
            self._replicas = {name: known[name] for name in reports if name in known}
            for name, stats in reports.items():
                if stats is None:
                    continue
                replica = self._replicas.setdefault(name, ReplicaState(stats, stats.load))
                replica.stats = stats
                replica.update_load(stats.load)
                for request_id, assignment in list(replica.assignments.items()):
                    reported = (
                        assignment.accepted_version is not None
                        and assignment.accepted_version <= stats.load.version
                    )
                    if reported or assignment.time < expired:
                        replica.drop_assignment(request_id)
            self._replicas = dict(sorted(self._replicas.items()))
            self._claims = claims({name: r.load for name, r in self._replicas.items()})
            # If requests are being routed, rebuild the index now, so that none waits for it.
            routing = self._cached_index and self._cached_index.used
            self._cached_index = None
            if routing:
                self._index()

    def holder(self, request: GenerationRequest) -> PrefixHolder | None:
        """The replica that has reported the longest hit, for another to copy the prefix from."""
        with self._lock:
            blocks = self._index().find(request.hashes).blocks
            holders = [
                (count, -replica.load.pending_prefill_work, name)
                for (name, replica), count in zip(self._replicas.items(), blocks, strict=True)
                if count
                and replica.stats.fingerprint == request.fingerprint
                and name not in self._silent
            ]
        if not holders:
            return None
        count, _, name = max(holders)  # of equal hits, the one with the least pending prefill
        return PrefixHolder(replica=name, blocks=count)

    def cached_blocks_by_replica(self, hashes: Sequence[BlockHash]) -> dict[str, int]:
        """How many of these leading blocks each replica has reported."""
        with self._lock:
            return dict(zip(self._replicas, self._index().find(hashes).blocks, strict=True))

    def hits(self, request: GenerationRequest) -> dict[str, int]:
        """How many of the prompt's leading tokens each replica has cached, or has been sent."""
        with self._lock:
            return {candidate.id: candidate.hit for candidate in self._candidates(request)}

    def store_hit(self, request: GenerationRequest) -> int:
        """How many of the prompt's leading tokens the replicas have reported in the KV store."""
        with self._lock:
            return self._store_hit(request)

    def must_hold(self, request: GenerationRequest, waited_s: float) -> bool:
        """Whether to hold a request back for now, since it would evict live sessions.

        If not, its room is reserved until `choose`, or a whole burst would pass at once.
        """
        with self._lock:
            has_sessions = any(
                r.load.session_blocks or r.load.agent_turn_blocks for r in self._replicas.values()
            )
            if not (has_sessions and (candidates := self._candidates(request))):
                return False
            routing_request = self._routing_request(request)
            if with_room := admitting(routing_request, candidates, waited_s):
                self._assign(request, rank(routing_request, with_room)[0], "load", keys=[])
            return not with_room

    def dry_run(
        self, request: GenerationRequest, policy: str, copies: bool
    ) -> tuple[list[ReplicaEstimate], RoutingDecision | None]:
        """A dry run of `choose`, which records no assignment."""
        if copies and policy == "prefix":
            request = replace(request, holder=self.holder(request))
        with self._lock:
            if not (candidates := self._candidates(request)):
                return [], None
            routing_request = self._routing_request(request)
            ranked = order(routing_request, candidates, policy, self._turn)
        return estimates(routing_request, ranked), decision_of(ranked, policy)

    def choose(
        self, request: GenerationRequest, among: set[str], policy: str, prefer: str | None = None
    ) -> list[str]:
        """Rank the replicas that can serve a request, and assign it to the first."""
        self.drop_unaccepted(request.id)  # Serve asks again when its first choice was full
        with self._lock:
            candidates = [c for c in self._candidates(request) if c.id in among]
            if not candidates:
                return []
            ranked = order(self._routing_request(request), candidates, policy, self._turn)
            self._turn += 1
            if prefer:
                ranked.sort(key=lambda candidate: candidate.id != prefer)
            best, keys = ranked[0], list(self._index().find(request.hashes).summary_keys)
            self._assign(request, best, decision_of(ranked, policy), keys)
            self._sessions.record(request, best.id)
            if is_new_prefix(_num_tokens(request), best.hit):
                self._replicas[best.id].last_new_prefix_at = self._clock()
        return [candidate.id for candidate in ranked]

    def idle_replica(
        self, request: GenerationRequest, queued_at: str, waited_s: float
    ) -> str | None:
        """A replica with no queue to reroute to, once that costs less than the wait so far.

        This is how a backlog reaches the replica that was started for it. A replica whose queue is
        another tenant's will do too, if that tenant gets more than its share of the fleet.
        """
        with self._lock:
            now, tenant = self._clock(), request.tenant.name
            idle = {
                name
                for name, replica in self._replicas.items()
                if name != queued_at
                and now - replica.rerouted_at > _REROUTE_GAP_S
                and replica.is_open_to(tenant, has_claim=tenant in self._claims[name])
            }
            if not idle or waited_s < _REROUTE_AFTER_S:
                return None
            for candidate in self._candidates(request):
                # Its own prefill counts twice, as a margin against moving for nothing.
                tokens = candidate.pending_prefill_work + 2 * (_num_tokens(request) - candidate.hit)
                if candidate.id in idle and tokens * candidate.prefill_s_per_token < waited_s:
                    self._replicas[candidate.id].rerouted_at = now
                    return candidate.id
        return None

    def record_acceptance(self, request_id: str, name: str, load: EngineLoad) -> RoutingDecision:
        """Record that a replica has accepted a request. Return why it was routed there."""
        decision: RoutingDecision = "load"  # if the first choice was full
        with self._lock:
            if (replica := self._replicas.get(name)) and (
                assignment := replica.assignments.get(request_id)
            ):
                assignment.accepted_version, decision = load.version, assignment.decision
        self.observe(name, load)
        self.drop_unaccepted(request_id)  # at the first choice, if another replica has taken it
        return decision

    def observe(self, name: str, load: EngineLoad) -> None:
        """Take the load that a replica sent with a stream's output."""
        with self._lock:
            if replica := self._replicas.get(name):
                replica.update_load(load)

    def session_ends(
        self, request: GenerationRequest, served_by: str, calls_tool: bool
    ) -> list[tuple[str, SessionEnd]]:
        """What to tell which replicas of a turn that has ended, since they cannot see it."""
        if not (request.is_agent_turn and request.hashes):
            return []
        with self._lock:
            hits = self._index().find(request.hashes)
            # Whether one had the session, or only its system prompt, is for the replica to tell.
            left = [
                name
                for name, blocks in zip(self._replicas, hits.blocks, strict=True)
                if name != served_by and 2 * blocks > len(request.hashes)
            ]
        hashes = request.hashes
        ends = [(name, SessionEnd(hashes[len(hashes) // 3 :], moved=True)) for name in left]
        return ends if calls_tool else [*ends, (served_by, SessionEnd(hashes[-2:], moved=False))]

    def record_abort(self, name: str, streams: int) -> None:
        """Stop counting streams that this gateway has aborted, as at the end of a tool call.

        Otherwise, until the next report, a client's next turn would count its last one as load.
        """
        with self._lock:
            if replica := self._replicas.get(name):
                running = max(0, replica.load.running - streams)
                replica.load = replica.load._replace(
                    running=running, streams_ahead=min(running, replica.load.streams_ahead)
                )

    def drop_unaccepted(self, request_id: str) -> None:
        """Drop a request's assignment, unless the replica has accepted it."""
        with self._lock:
            for replica in self._replicas.values():
                if (
                    assignment := replica.assignments.get(request_id)
                ) and assignment.accepted_version is None:
                    replica.drop_assignment(request_id)

    def names(self) -> set[str]:
        with self._lock:
            return self._replicas.keys() - self._silent

    def snapshot(self) -> dict[str, EngineStats]:
        with self._lock:
            return {
                name: replica.stats._replace(load=replica.load)
                for name, replica in self._replicas.items()
                if name not in self._silent
            }

    def loads(self) -> dict[str, EngineLoad]:
        """Of all replicas, even the silent ones."""
        with self._lock:
            return {name: replica.load for name, replica in self._replicas.items()}

    def responsive_loads(self) -> list[EngineLoad]:
        with self._lock:
            return [r.load for name, r in self._replicas.items() if name not in self._silent]

    def set_silent(self, names: set[str]) -> None:
        """Send these replicas nothing, and leave them out of `names` and `snapshot`."""
        with self._lock:
            self._silent = names

    def _assign(
        self, request: GenerationRequest, to: Candidate, decision: RoutingDecision, keys: list[int]
    ) -> None:
        replica, length = self._replicas[to.id], _num_tokens(request)
        replica.assignments[request.id] = Assignment(
            time=self._clock(),
            keys=keys,
            uncached_tokens=length - to.hit,
            work=prefill_work(to.hit, length, to.crossover),
            streams=len(request.outputs),
            decision=decision,
            adapter=request.namespace.adapter,
            tenant=request.tenant,
        )
        replica.assigned_keys.update(keys)

    def _index(self) -> PrefixIndex:
        self._cached_index = self._cached_index or PrefixIndex(
            [r.stats for r in self._replicas.values()]
        )
        return self._cached_index

    def _candidates(self, request: GenerationRequest) -> list[Candidate]:
        hits = self._index().find(request.hashes)
        depths = hits.summary_keys
        keys, candidates = list(depths), []
        holder = request.holder and self._replicas.get(request.holder.replica)
        reported = zip(self._replicas.items(), hits.blocks, hits.device_blocks, strict=True)
        for (name, replica), blocks, on_device in reported:
            if replica.can_serve(request) and name not in self._silent:
                assigned = replica.assigned_blocks(keys, depths)
                candidate = replica.as_candidate(
                    name, max(blocks, assigned), max(on_device, assigned)
                )
                if holder and holder.stats.arithmetic != replica.stats.arithmetic:
                    candidate.copy_s_per_token = math.inf  # the holder would give it nothing
                if adapter := request.namespace.adapter:
                    candidate.adapter_tokens = replica.adapter_tokens(adapter)
                if replica.load.tenants:
                    replica.discount_overtaken(candidate, request.tenant, _num_tokens(request))
                candidates.append(candidate)
        return candidates

    def _routing_request(self, request: GenerationRequest) -> RoutingRequest:
        leading = list(islice(self._index().find(request.hashes).summary_keys, _KEY_BLOCKS))
        key = leading[-1] if leading else 0
        holder = request.holder
        replica = holder and self._replicas.get(holder.replica)
        peer_hit = holder.blocks * replica.stats.block_size if holder and replica else 0
        return RoutingRequest(
            prompt_tokens=_num_tokens(request),
            max_tokens=request.sampling.max_tokens,
            prefix_key=key,
            peer_hit=peer_hit,
            affinity=self._sessions.affinity(request),
            store_hit=self._store_hit(request),
            is_agent_turn=request.is_agent_turn,
            is_within_share=self._is_within_share(request),
        )

    def _is_within_share(self, request: GenerationRequest) -> bool:
        loads = [replica.load for replica in self._replicas.values()]
        if not any(
            load.tenants and (load.session_blocks or load.agent_turn_blocks) for load in loads
        ):
            return False
        sent = sum(replica.unaccepted_blocks(request.tenant) for replica in self._replicas.values())
        return is_within_share(loads, request.tenant, sent + len(request.hashes))

    def _store_hit(self, request: GenerationRequest) -> int:
        blocks = self._index().find(request.hashes).store_blocks
        return blocks and blocks * next(iter(self._replicas.values())).stats.block_size


def _num_tokens(request: GenerationRequest) -> int:
    """The tokens to prefill: the prompt, plus the longest output if the request is resumed."""
    return len(request.prompt) + max(map(len, request.outputs.values()))


@cache
def deployment_view(deployment_id: Hashable) -> FleetView:
    """The view that a deployment's router and its callers in this process share.

    Serve makes a handle's router itself and gives the caller no reference to it, so both look the
    view up. This cannot live beside the router, whose module Serve copies by value.
    """
    return FleetView()
