"""Shares a replica between tenants by their weights. Within a tenant, `ShortestFirst` chooses."""

from dataclasses import dataclass
from itertools import accumulate, dropwhile

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.batch import ScheduledBatch
from replica.engine.policies import holdings
from replica.engine.policies.interface import BatchBuilder, Candidate
from replica.engine.policies.service import Account, ServiceCounters
from replica.engine.policies.shortest_first import MAX_OVERTAKE_S, ShortestFirst
from replica.engine.sequence import Sequence
from replica.engine.step_cost import MIN_CHUNK, StepCostModel

_AHEAD_STEPS = 2  # a tenant that leads by more work than these hold gets only spare capacity
_MAX_SKIPPED_STEPS = 20  # so that no weight stops a tenant's streams for long
_MIN_DECODES = 64  # a step is not cut to fewer, since reading the weights would take much of it
# A step that ends a light tenant's prefill may leave the others out. Such a step is inefficient, so
# it is allowed for this part of the steps, and this many in a row.
_SHORT_STEP_SHARE, _MAX_SHORT_STEPS = 1 / 3, 4
_MAX_WITHOUT_ROOM = 8  # tenants that try in vain to start a request, so that many slow no step


@dataclass(eq=False, slots=True)
class _Tenant:
    """One that has sequences here, for the length of one `fill`."""

    name: str
    account: Account
    running: list[Sequence]  # as the step began
    lead: float  # likewise
    has_decoded: bool = False
    has_decodes_left: bool = False


class FairShares:
    """Tenants take turns by their service counters, in three classes.

    Those with credit go first, then those at their share. Those well ahead of it only fill a step
    that would be too small to be efficient.
    """

    # A new request waits for every step in flight, and the pause between two long ones is small.
    max_overlapped_s = 0.04

    def __init__(
        self, builder: BatchBuilder, kv: KVCacheManager, cost: StepCostModel, max_tokens: int
    ) -> None:
        self._builder, self._kv, self._cost, self._max_tokens = builder, kv, cost, max_tokens
        self._within = ShortestFirst(builder, kv, cost)
        self.counters = ServiceCounters(cost)
        self._short_steps = float(_MAX_SHORT_STEPS)  # that may be taken now
        # Of the step that is being filled:
        self._tenants: dict[str, _Tenant] = {}  # in the order of their turns
        self._blocked: Candidate | None = None  # the first that waits for room
        self._num_without_room = 0  # tenants that have had their turn

    def fill(self, batch: ScheduledBatch) -> None:
        light, due, ahead = list[_Tenant](), list[_Tenant](), list[_Tenant]()
        slack, tenants = self._slack, self._active_tenants()
        for tenant in tenants:
            (light if tenant.lead < 0 else due if tenant.lead <= slack else ahead).append(tenant)
        self._tenants = {tenant.name: tenant for tenant in light + due + ahead}
        overdue = [t for t in due + ahead if t.account.skipped_steps >= _MAX_SKIPPED_STEPS]
        self._serve(batch, light + overdue, light, spare=False)
        if (due or ahead) and not self._ends_early(batch):
            self._serve(batch, due, due, spare=False)
            self._serve(batch, ahead, ahead, spare=True)
        for tenant in tenants:
            is_skipped = tenant.running and not tenant.has_decoded
            tenant.account.skipped_steps = tenant.account.skipped_steps + 1 if is_skipped else 0
        backlogged = [tenant.account for tenant in tenants if self._wants_more(tenant, batch)]
        self.counters.end_step(self._tenants, backlogged)
        self._tenants, self._blocked, self._num_without_room = {}, None, 0

    def victim_for_decode(self, running: list[Sequence]) -> Sequence:
        """Of the tenant that holds most blocks for its weight, among those that run several."""
        groups = [own for own in holdings.by_tenant(running).values() if len(own) > 1]

        def held(own: list[Sequence]) -> float:
            return holdings.held_blocks(own, self._kv) / self._tenants[own[0].tenant].account.weight

        if not groups:
            return running[-1]
        return self._within.victim_for_decode(max(groups, key=held) if groups[1:] else groups[0])

    def victims_for(
        self, candidate: Candidate, decodes: list[Sequence], missing_blocks: int
    ) -> list[Sequence]:
        """Of tenants that have had more service and hold more, or else of its own."""
        sequence, running = candidate.sequence, self._builder.running
        if (weights := self._preemptible_by(sequence)) and (
            victims := holdings.victims_for_room(
                sequence, missing_blocks, running, weights, self._kv
            )
        ):
            return victims
        own = holdings.by_tenant(decodes)[sequence.tenant]
        return self._within.victims_for(candidate, own, missing_blocks)

    def may_pass(self, sequence: Sequence, blocked: Candidate) -> bool:
        return self._within.may_pass(sequence, blocked)

    def _active_tenants(self) -> list[_Tenant]:
        """The lowest counter first."""
        running, queues = holdings.by_tenant(self._builder.running), self._builder.waiting.by_tenant
        weights = {name: own[-1].request.tenant.weight for name, own in running.items()}
        weights |= {name: queue.weight for name, queue in queues.items()}
        tenants = []
        for name, weight in weights.items():
            account = self.counters.account(name, weight)
            tenants.append(_Tenant(name, account, running[name], self.counters.lead(account)))
        return sorted(tenants, key=lambda tenant: tenant.account.counter)

    def _ends_early(self, batch: ScheduledBatch) -> bool:
        """Whether to send a light tenant's first token on its way without the others' work."""
        self._short_steps = min(_MAX_SHORT_STEPS, self._short_steps + _SHORT_STEP_SHARE)
        if not any(chunk.max_outputs for chunk in batch.prefill_sequences):
            return False
        if batch.work >= self._cost.efficient_work:
            return True
        if allowed := self._short_steps >= 1:
            self._short_steps -= 1
        return allowed

    def _serve(
        self, batch: ScheduledBatch, decoding: list[_Tenant], prefilling: list[_Tenant], spare: bool
    ) -> None:
        cost = self._cost
        for tenant in decoding:
            if tenant.running and not tenant.has_decoded:
                self._add_decodes(batch, tenant, cost.efficient_work if spare else cost.step_work)
        for tenant in prefilling:
            limit = batch.decode_work + cost.prefill_budget(batch.decode_work)
            work = (cost.efficient_work if spare else limit) - batch.work
            if work <= (MIN_CHUNK if batch.prefills else 0):
                break
            self._add_prefills(batch, tenant, work)

    def _add_decodes(self, batch: ScheduledBatch, tenant: _Tenant, max_work: float) -> None:
        """As many as fit. If that is not all, they take turns."""
        sequences, account = tenant.running, tenant.account
        work = self._cost.decode_work(len(sequences), sum([len(s.tokens) for s in sequences]))
        count = int(len(sequences) * (max_work - batch.work) / work)
        if not batch.prefills:
            count = max(count, _MIN_DECODES - batch.num_tokens)
        if (count := min(count, self._max_tokens - batch.num_tokens)) <= 0:
            return
        if count < len(sequences):
            first = account.next_decode % len(sequences)
            sequences = (sequences[first:] + sequences[:first])[:count]
            account.next_decode, tenant.has_decodes_left = first + count, True
        before, tenant.has_decoded = batch.work, True
        self._builder.add_decodes(batch, sequences)
        self.counters.charge(account, decode_work=batch.work - before)

    def _add_prefills(self, batch: ScheduledBatch, tenant: _Tenant, work: float) -> None:
        queue = self._builder.waiting.by_tenant.get(tenant.name)
        queues = [queue] if queue and self._num_without_room < _MAX_WITHOUT_ROOM else []
        if not (queues or _is_prefilling(tenant.running)):
            return
        running = [sequence for sequence in tenant.running if sequence.allocation]
        candidates = self._within.candidates(
            running, queues, bool(queues) and self._may_preempt(tenant)
        )
        if queues and len(self._tenants) > 1:
            candidates = self._startable(batch, tenant, candidates)
        before = len(batch.prefill_sequences)
        blocked = self._builder.add_prefills(batch, candidates, work)
        self._blocked = self._blocked or blocked
        if queues and len(batch.prefill_sequences) == before:
            self._num_without_room += bool(self._blocked) or not self._has_room()
        for chunk in batch.prefill_sequences[before:]:
            if chunk.sequence.first_token_at is None:  # what a preemption has cost is not charged
                work = self._cost.work(chunk.start, chunk.end - chunk.start)
                self.counters.charge(tenant.account, prefill_work=work)

    def _startable(
        self, batch: ScheduledBatch, tenant: _Tenant, candidates: list[Candidate]
    ) -> list[Candidate]:
        """Leave out those that could starve a request that waits for blocks or an adapter."""
        kv, builder = self._kv, self._builder
        if not (waiting := [c.sequence for c in candidates if not c.sequence.allocation]):
            return candidates
        allowed = waiting
        if self._blocked:
            # Each tenant keeps to its share of what the first that waits does not need.
            weights = sum(other.account.weight for other in self._tenants.values())
            spare = kv.pool.total - kv.num_blocks(self._blocked.sequence) - kv.growth
            room = spare * tenant.account.weight / weights
            room -= holdings.held_blocks(tenant.running, kv) + len(tenant.running) * kv.growth
            needs = accumulate(holdings.needed_blocks(s, kv) + kv.growth for s in waiting)
            allowed = waiting[: next((n for n, need in enumerate(needs) if need > room), None)]
        if allowed and not kv.adapters.num_free:
            lacking = next((s for s in allowed if not kv.adapters.has_room(s.adapter)), None)
            if lacking and lacking is allowed[0] and (takers := self._preemptible_by(lacking)):
                for victim in holdings.victims_for_adapter(lacking, builder.running, takers):
                    builder.preempt(victim, batch)
            if lacking and len(builder.waiting.by_tenant) > 1:
                # Its tenant then falls behind and goes first in every step, so that a slot drains.
                last_arrival, place = lacking.arrival + MAX_OVERTAKE_S, allowed.index(lacking)
                allowed = allowed[:place] + [s for s in allowed[place:] if s.arrival < last_arrival]
        if allowed is waiting:
            return candidates
        chosen = set(allowed)
        return [c for c in candidates if c.sequence.allocation or c.sequence in chosen]

    def _has_room(self) -> bool:
        return self._kv.has_room(len(self._builder.running))

    def _may_preempt(self, tenant: _Tenant) -> bool:
        """A quick test that spares a full replica from ranking a tenant's queue in vain."""
        claim = (len(tenant.running) + 1) / tenant.account.weight
        has_slot = self._kv.has_room(0)
        return any(
            has_slot or holdings.outholds(len(other.running), other.account.weight, claim)
            for other in self._yielding_to(tenant.name)
        )

    def _preemptible_by(self, sequence: Sequence) -> dict[str, float]:
        """The weights of its tenant and of those that it may preempt, if there are any.

        A sequence that has been preempted waits for room, and takes none.
        """
        if sequence.num_hit_tokens is not None or not (later := self._yielding_to(sequence.tenant)):
            return {}
        return {t.name: t.account.weight for t in (self._tenants[sequence.tenant], *later)}

    def _yielding_to(self, name: str) -> list[_Tenant]:
        """The tenants that one may preempt. Two that are near their shares only wait for room."""
        own, *later = dropwhile(lambda tenant: tenant.name != name, self._tenants.values())
        if own.lead < 0 or not own.running:
            return [tenant for tenant in later if tenant.running[1:]]
        slack = self._slack
        return [t for t in later if t.running[1:] and own.lead <= slack < t.lead]

    @property
    def _slack(self) -> float:
        return min(_AHEAD_STEPS * self._cost.step_work, self.counters.max_credit)

    def _wants_more(self, tenant: _Tenant, batch: ScheduledBatch) -> bool:
        if tenant.name in self._builder.waiting.by_tenant or tenant.has_decodes_left:
            return True
        started = [s.sequence for s in batch.prefill_sequences if s.sequence.tenant == tenant.name]
        return tenant.account.skipped_steps > 0 or _is_prefilling(tenant.running + started)


def _is_prefilling(sequences: list[Sequence]) -> bool:
    return any(
        (own := s.allocation) and own.num_scheduled_tokens < own.prefill_end for s in sequences
    )
