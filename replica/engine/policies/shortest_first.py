"""Who goes next and who is preempted: shorter prefills first, and no request takes everything."""

from collections import Counter
from operator import attrgetter, itemgetter
from typing import NamedTuple

from replica.engine.allocation.kv_cache_manager import KVCacheManager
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


class Candidate(NamedTuple):
    """A sequence with tokens to prefill. Its first three fields give its place."""

    excess: int  # the slots above the fair share that its request would hold, with it
    deadline: float  # later arrivals may overtake it until then
    order: int
    size: int  # its tokens left to prefill, and those that its request has had
    leaves: int  # to start, it may preempt any other request down to this many sequences
    sequence: Sequence


class SchedulingPolicy:
    def __init__(self, kv: KVCacheManager, cost: StepCostModel) -> None:
        self._kv, self._cost = kv, cost
        self._fair_slots = max(1, int(kv.num_slots * _FAIR_SHARE))
        self._fair_blocks = int(kv.pool.total * _FAIR_SHARE)

    def candidates(self, running: list[Sequence], waiting: RequestQueue) -> list[Candidate]:
        """The prefills under way and the first that wait, in the order in which to serve them."""
        found = [
            self._candidate(sequence, 0, 0)
            for sequence in running
            if (own := sequence.allocation) and own.num_scheduled_tokens < own.prefill_end
        ]
        if waiting:
            held = _count_slots(running)
            has_room, most = self._kv.has_room(len(running)), max(held.values(), default=0)
            for place, sequence in waiting.heads(_MAX_CANDIDATES) if has_room or most > 1 else ():
                share = sequence.share
                excess = max(0, held[share] + place + 1 - self._fair_slots)
                alone = not held[share] and waiting.count(share) == 1
                if alone and self._kv.num_blocks(sequence) <= self._fair_blocks:
                    leaves = 1
                else:
                    leaves = self._kv.num_slots if excess else self._fair_slots
                if has_room or most > leaves:
                    found.append(self._candidate(sequence, excess, leaves))
        return sorted(found, key=attrgetter("excess", "deadline", "order"))

    def victim_for_decode(self, running: list[Sequence]) -> Sequence:
        """The youngest sequence of the requests that have most."""
        held = _count_slots(running)
        return max(reversed(running), key=lambda sequence: held[sequence.share])

    def victims_for(
        self, candidate: Candidate, decodes: list[Sequence], missing_blocks: int
    ) -> list[Sequence]:
        """Those to preempt for a slot and these blocks. Empty if all would not be enough."""
        held, ranked = Counter[Share](), []
        for sequence in decodes:
            held[sequence.share] += 1
            if held[sequence.share] > candidate.leaves:
                ranked.append((held[sequence.share], sequence))
        victims = []
        for _, victim in sorted(ranked, key=itemgetter(0))[::-1]:
            victims.append(victim)
            missing_blocks -= self._kv.num_unshared_blocks(victim) + self._kv.growth
            if missing_blocks <= 0:
                return victims
        return []

    def may_pass(self, sequence: Sequence, blocked: Candidate, running: list[Sequence]) -> bool:
        """Whether a short sequence may start ahead of one that waits for blocks.

        All that have done so must leave it enough, so that it starts once the older ones end.
        """
        kv = self._kv
        passed = [s for s in running if s.arrival > blocked.deadline] + [sequence]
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
        return Candidate(excess, sequence.arrival + delay_s, sequence.order, size, leaves, sequence)


def _count_slots(running: list[Sequence]) -> Counter[Share]:
    return Counter([sequence.share for sequence in running])


def short_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """Those that are behind a much longer prefill, the shortest first."""
    short, longest = [], 0
    for candidate in candidates:
        if candidate.size < longest * SHORT_SHARE and not candidate.excess:
            short.append(candidate)
        longest = max(longest, candidate.size)
    return sorted(short, key=lambda candidate: candidate.size)
