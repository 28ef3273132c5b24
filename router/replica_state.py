"""What a gateway knows of one replica: its last report, and the requests sent to it since."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from replica.protocol.requests import NO_TENANT, GenerationRequest, TenantShare
from replica.protocol.stats import EngineLoad, EngineStats, TenantLoad
from router.ranking import ADAPTER_LOAD_TOKENS, ADAPTER_WAIT_TOKENS, Candidate
from router.shares import FeltLoad, felt_load

# Why a replica was chosen. prefix: it had the longest hit. new: no replica had a hit. load: another
# had a longer hit, but would have cost more.
RoutingDecision: TypeAlias = Literal["prefix", "new", "load", "round_robin"]

_STEP_S, _STREAM_TOKENS = 0.1, 32  # about a step's length, and the work that a stream counts as


@dataclass
class Assignment:
    """A request routed to a replica. It is counted here until that replica's report shows it."""

    time: float
    keys: list[int]  # the prompt's summary keys
    uncached_tokens: int
    work: float  # as in `prefill_work`
    streams: int
    decision: RoutingDecision
    adapter: str = ""
    tenant: TenantShare = NO_TENANT
    accepted_version: int | None = None  # the first version of the replica's load that includes it


@dataclass
class ReplicaState:
    stats: EngineStats
    load: EngineLoad  # the newest known, which may have come on a stream
    last_new_prefix_at: float = -math.inf  # when this gateway last sent it a new prefix
    rerouted_at: float = -math.inf  # when `idle_replica` last returned it
    assignments: dict[str, Assignment] = field(default_factory=dict)
    assigned_keys: Counter[int] = field(default_factory=Counter)

    def drop_assignment(self, request_id: str) -> None:
        if assignment := self.assignments.pop(request_id, None):
            for key in assignment.keys:
                self.assigned_keys[key] -= 1
                if not self.assigned_keys[key]:
                    del self.assigned_keys[key]

    def can_serve(self, request: GenerationRequest) -> bool:
        """During an update, some replicas may have another tokenizer or other adapters."""
        adapter = request.namespace.adapter
        has_adapter = not adapter or adapter in self.stats.adapters
        return has_adapter and self.stats.tokenizer_fingerprint == request.tokenizer_fingerprint

    def update_load(self, load: EngineLoad) -> None:
        if load.version > self.load.version:
            self.load = load

    def assigned_blocks(self, keys: list[int], depths: dict[int, int]) -> int:
        """The prompt's leading blocks that this gateway has already sent to the replica."""
        assigned = self.assigned_keys
        if not keys or keys[0] not in assigned:
            return 0
        # The assigned keys are a prefix of `keys`, so bisection finds the first that is not.
        found = bisect_left(keys, True, key=lambda key: key not in assigned)
        return depths[keys[found - 1]]

    def adapter_tokens(self, adapter: str) -> int:
        """See `Candidate`."""
        sent = (assignment.adapter for assignment in self.assignments.values())
        if adapter in self.load.loaded_adapters or adapter in sent:
            return 0
        return ADAPTER_LOAD_TOKENS if self.load.free_adapter_slots else ADAPTER_WAIT_TOKENS

    def is_open_to(self, tenant: str, has_claim: bool) -> bool:
        """Whether a queued request that moved here would find none ahead of it."""
        unaccepted = (sent for sent in self.assignments.values() if sent.accepted_version is None)
        if not has_claim:
            return not (self.load.waiting or any(unaccepted))
        own = self.load.tenants.get(tenant)
        return not ((own and own.is_waiting) or any(s.tenant.name == tenant for s in unaccepted))

    def unaccepted_blocks(self, tenant: TenantShare) -> int:
        """That a tenant's requests will need, which its load does not show yet."""
        own = (sent for sent in self.assignments.values() if sent.tenant.name == tenant.name)
        tokens = sum(sent.uncached_tokens for sent in own if sent.accepted_version is None)
        return tokens // self.stats.block_size

    def discount_overtaken(self, candidate: Candidate, tenant: TenantShare, tokens: int) -> None:
        """Take other tenants' load out of a candidate, as far as a request would overtake it.

        `tokens` is the request's length. What it overtakes still costs it up to a step.
        """
        load, tenants = self.load, dict(self.load.tenants)
        sequences = load.running + load.waiting
        for sent in self.assignments.values():
            if sent.accepted_version is None:
                old = tenants.get(sent.tenant.name) or TenantLoad(sent.tenant.weight)
                tenants[sent.tenant.name] = old._replace(
                    sequences=old.sequences + sent.streams,
                    prefill_work=old.prefill_work + sent.work,
                )
                sequences += sent.streams
        total = FeltLoad(candidate.pending_prefill_work, sequences)
        felt = felt_load(total, tenants, tenant, own_work=tokens - candidate.hit)
        work, streams = total.prefill_work - felt.prefill_work, sequences - felt.sequences
        step_tokens, overtaken = _STEP_S / load.prefill_s_per_token, work + _STREAM_TOKENS * streams
        candidate.pending_prefill_work += min(step_tokens, overtaken) - work
        candidate.is_crowded = overtaken > step_tokens
        candidate.streams *= 1 - streams / max(1, sequences)
        waiting_tokens = load.waiting_blocks * self.stats.block_size
        passed = int(waiting_tokens * work / max(1.0, total.prefill_work))
        candidate.free_tokens += passed
        candidate.active_tokens -= passed

    def as_candidate(self, name: str, blocks: int, device_blocks: int) -> Candidate:
        load, stats, size = self.load, self.stats, self.stats.block_size
        work = load.pending_prefill_work
        streams = load.running + load.waiting - load.streams_ahead
        incoming_tokens = 0
        for assignment in self.assignments.values():
            if assignment.accepted_version is None:
                work += assignment.work
                streams += assignment.streams
                incoming_tokens += assignment.uncached_tokens
        stored_blocks = load.used_blocks + load.cached_blocks + load.host_cached_blocks
        return Candidate(
            name,
            hit=blocks * size,
            pending_prefill_work=work,
            streams=streams,
            stored_tokens=stored_blocks * size + incoming_tokens,
            capacity=(load.total_blocks + load.host_blocks) * size,
            hardware=stats.hardware,
            prefill_s_per_token=load.prefill_s_per_token,
            last_new_prefix_at=max(self.last_new_prefix_at, load.last_new_prefix_at),
            on_host=(blocks - device_blocks) * size,
            free_tokens=(load.total_blocks - load.used_blocks - load.waiting_blocks) * size
            - incoming_tokens,
            copy_s_per_token=load.copy_s_per_token,
            crossover=stats.crossover,
            store_s_per_token=stats.store.read_s_per_token if stats.store else math.inf,
            store_delay_s=stats.store.read_delay_s if stats.store else 0.0,
            active_tokens=(load.used_blocks + load.waiting_blocks) * size + incoming_tokens,
            session_tokens=load.session_blocks * size,
            agent_tokens=(load.session_blocks + load.agent_turn_blocks) * size,
        )
