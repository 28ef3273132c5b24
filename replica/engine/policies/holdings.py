"""What tenants hold of a replica's slots, blocks and adapter slots, and who must give some up."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.sequence import Sequence
from replica.kv_cache.blocks import Block

# A tenant is preempted only if it holds this many times what the other would, each for its weight.
# So the two never take the same room back and forth.
_MARGIN = 1.25


def by_tenant(sequences: Iterable[Sequence]) -> dict[str, list[Sequence]]:
    groups = defaultdict[str, list[Sequence]](list)
    for sequence in sequences:
        groups[sequence.request.tenant.name].append(sequence)
    return groups


def held_blocks(sequences: Iterable[Sequence], kv: KVCacheManager) -> int:
    """A prefix that several share counts once, unless they share different lengths of it."""
    own, shared = 0, dict[Block, int]()
    for sequence in sequences:
        if allocation := sequence.allocation:
            own += kv.num_unshared_blocks(sequence)
            table = allocation.block_table
            if length := bisect_left(table, True, key=lambda block: block.ref_count == 1):
                shared[table[length - 1]] = length
    return own + sum(shared.values())


def needed_blocks(sequence: Sequence, kv: KVCacheManager) -> int:
    """That a waiting sequence would take, without those that it must leave to others."""
    return kv.blocks_to_allocate(sequence) - kv.reserved_for_others(sequence)


def outholds(held: float, weight: float, claim: float) -> bool:
    """`claim` is what another tenant would hold, for each unit of its weight."""
    return held / weight >= _MARGIN * claim


def victims_for_room(
    sequence: Sequence,
    missing_blocks: int,
    running: list[Sequence],
    weights: Mapping[str, float],
    kv: KVCacheManager,
) -> list[Sequence]:
    """Those to preempt for a slot and these blocks. Empty if all would not be enough.

    `weights` has the sequence's tenant and those that it may preempt. They are compared by what
    it lacks. Each keeps one sequence, or a long one might never end.
    """
    groups, for_blocks = by_tenant(running), missing_blocks > 0
    held = {n: held_blocks(groups[n], kv) if for_blocks else len(groups[n]) for n in weights}
    wanted = held.pop(sequence.tenant) + (needed_blocks(sequence, kv) if for_blocks else 1)
    claim, victims, released = wanted / weights[sequence.tenant], [], Counter[Block]()
    for name in held:  # the last is the youngest of the lowest priority
        groups[name].sort(key=lambda s: s.request.priority)
    while names := [n for n in held if groups[n][1:] and outholds(held[n], weights[n], claim)]:
        name = max(names, key=lambda name: held[name] / weights[name])
        victims.append(victim := groups[name].pop())
        freed = kv.num_unshared_blocks(victim)
        for block in victim.allocation.block_table if victim.allocation and for_blocks else ():
            released[block] += 1
            freed += 1 < block.ref_count == released[block]
        held[name] -= freed
        if (missing_blocks := missing_blocks - freed - kv.growth) <= 0:
            return victims
    return []


def victims_for_adapter(
    sequence: Sequence, running: list[Sequence], weights: Mapping[str, float]
) -> list[Sequence]:
    """All users of the least used adapter that only tenants with too many use, if there is one."""
    users, adapters = defaultdict[str, list[Sequence]](list), defaultdict[str, set[str]](set)
    for other in running:
        if other.adapter:
            users[other.adapter].append(other)
            adapters[other.tenant].add(other.adapter)
    claim = (len(adapters[sequence.tenant]) + 1) / weights[sequence.tenant]
    over = {
        n for n in weights if len(adapters[n]) > 1 and outholds(len(adapters[n]), weights[n], claim)
    }
    eligible = [group for group in users.values() if all(s.tenant in over for s in group)]
    return min(eligible, key=len, default=[])
