"""The policy without tenants: shorter prefills go first, and no request takes everything."""

import math
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter, itemgetter

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.batch import ScheduledBatch
from replica.engine.policies.interface import BatchBuilder, Candidate
from replica.engine.request_queue import RequestQueue
from replica.engine.sequence import Sequence, Share
from replica.engine.step_cost import StepCostModel

# Shorter prefills go first, but none starves. A request can be overtaken only by those that arrive
# within OVERTAKE_FACTOR times its own prefill time of it, and within MAX_OVERTAKE_S at most.
OVERTAKE_FACTOR = 8
MAX_OVERTAKE_S = 10.0
# After that it still leaves this part of each step to requests that are as much shorter.
SHORT_SHARE = 1 / 4
# A request may hold any number of slots, but gives up those above this part when others wait.
# A request is small if it takes no more than this part of the blocks.
_FAIR_SHARE = 1 / 16
_MAX_CANDIDATES = 256  # so that a long queue does not slow every step


class ShortestFirst:
    """A request's `priority` comes before all else."""

    max_overlapped_s = math.inf

    def __init__(self, builder: BatchBuilder, kv: KVCacheManager, cost: StepCostModel) -> None:
        self._builder, self._kv, self._cost = builder, kv, cost
        self._fair_slots = max(1, int(kv.num_slots * _FAIR_SHARE))
        self._fair_blocks = int(kv.pool.total * _FAIR_SHARE)

    def fill(self, batch: ScheduledBatch) -> None:
        builder = self._builder
        builder.add_decodes(batch, list(builder.running))
        candidates = self.candidates(builder.running, builder.waiting.by_tenant.values())
        builder.add_prefills(batch, candidates, self._cost.prefill_budget(batch.work))

    def candidates(
        self, running: list[Sequence], queues: Iterable[RequestQueue], may_preempt: bool = False
    ) -> list[Candidate]:
        """The prefills under way and the first that wait, in the order in which to serve them.

        With `may_preempt`, room may be made for any of them.
        """
        found = [
            self._candidate(sequence, 0, 0)
            for sequence in running
            if (own := sequence.allocation) and own.num_scheduled_tokens < own.prefill_end
        ]
        for waiting in queues:
            held = _count_slots(running)
            has_room = may_preempt or self._kv.has_room(len(self._builder.running))
            most = max(held.values(), default=0)
            for place, sequence in waiting.heads(_MAX_CANDIDATES) if has_room or most > 1 else ():
                share = sequence.share
                excess = max(0, held[share] + place + 1 - self._fair_slots)
                alone = not held[share] and waiting.is_alone(sequence)
                if alone and self._kv.num_blocks(sequence) <= self._fair_blocks:
                    leaves = 1
                else:
                    leaves = self._kv.num_slots if excess else self._fair_slots
                if has_room or most > leaves:
                    found.append(self._candidate(sequence, excess, leaves))
        return sorted(found, key=attrgetter("priority", "excess", "deadline", "order"))

    def victim_for_decode(self, running: list[Sequence]) -> Sequence:
        """The youngest sequence of the requests that have most, among the last in priority."""
        held = _count_slots(running)
        return max(reversed(running), key=lambda s: (s.request.priority, held[s.share]))

    def victims_for(
        self, candidate: Candidate, decodes: list[Sequence], missing_blocks: int
    ) -> list[Sequence]:
        """Of requests that hold many slots, and that do not come before it in priority."""
        held, ranked = Counter[Share](), []
        for sequence in decodes:
            held[sequence.share] += 1
            priority = sequence.request.priority
            if held[sequence.share] > candidate.leaves and priority >= candidate.priority:
                ranked.append(((priority, held[sequence.share]), sequence))
        victims = []
        for _, victim in sorted(ranked, key=itemgetter(0))[::-1]:
            victims.append(victim)
            missing_blocks -= self._kv.num_unshared_blocks(victim) + self._kv.growth
            if missing_blocks <= 0:
                return victims
        return []

    def may_pass(self, sequence: Sequence, blocked: Candidate) -> bool:
        """All that have passed must leave it enough, so that it starts once the older ones end."""
        kv, running = self._kv, self._builder.running
        passed = [
            s for s in running if s.arrival > blocked.deadline and s.tenant == sequence.tenant
        ]
        passed.append(sequence)
        spare = kv.pool.total - kv.num_blocks(blocked.sequence) - len(passed) * kv.growth
        return sum(map(kv.num_blocks, passed)) <= min(self._fair_blocks, spare)

    def _candidate(self, sequence: Sequence, excess: int, leaves: int) -> Candidate:
        if sequence.allocation:
            done = sequence.allocation.num_scheduled_tokens
        else:
            done = sequence.first_position(self._kv.match(sequence) * self._kv.block_size)
        tokens = len(sequence.tokens) - done
        delay_s = min(OVERTAKE_FACTOR * tokens * self._cost.prefill_s_per_token, MAX_OVERTAKE_S)
        size = tokens + sequence.share.prefilled_tokens
        priority, deadline = sequence.request.priority, sequence.arrival + delay_s
        return Candidate(priority, excess, deadline, sequence.order, size, leaves, sequence)


def _count_slots(running: list[Sequence]) -> Counter[Share]:
    return Counter([sequence.share for sequence in running])


def short_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """Those that are behind a much longer prefill of their priority, the shortest first."""
    short, longest = [], 0
    for candidate in candidates:
        if candidate.priority > candidates[0].priority:
            break
        if candidate.size < longest * SHORT_SHARE and not candidate.excess:
            short.append(candidate)
        longest = max(longest, candidate.size)
    return sorted(short, key=lambda candidate: candidate.size)
