"""Holds a long uncached prompt back while it would evict agents' sessions that are about to return.

Letting every session in would make each evict the next, and the fleet would do little but compute
prompts again. So most stay whole, and the few that do not fit wait.
"""

from replica.protocol.costs import prefill_work
from router.ranking import Candidate, RoutingRequest, plan_fetch

HOLD_POLL_S = 0.5  # how often a request that is held asks again
# A request is held only if it must compute this part of its prompt, and of a replica's cache.
_UNCACHED_SHARE, _CACHE_SHARE = 0.3, 0.02
# Parts of a cache that would be left to spare. With plenty, a replica takes any request. With less,
# it takes one long prefill at a time, and a request that is late anyway leaves a margin to others.
_PLENTY, _LATE_MARGIN = 0.5, 0.15
_PLENTY_SESSIONS = 4  # times what its agents need is plenty too
# These are multiples of the request's own prefill time.
_LATE, _MAX_WAIT, _MAX_BACKLOG = 2.0, 50.0, 0.1


def admitting(
    request: RoutingRequest, replicas: list[Candidate], waited_s: float
) -> list[Candidate]:
    """The replicas that may be sent the request now."""
    best, length = max(replicas, key=lambda replica: replica.hit), request.prompt_tokens
    hit = fetch.hit if (fetch := plan_fetch(request, best)) else best.hit
    work = prefill_work(hit, length, best.crossover)
    prefill_s = work * min(replica.prefill_s_per_token for replica in replicas)
    is_small = length - hit <= max(_UNCACHED_SHARE * length, _CACHE_SHARE * best.capacity)
    if is_small or request.is_within_share or waited_s > _MAX_WAIT * prefill_s:
        return replicas

    def admits(replica: Candidate) -> bool:
        # A session that waits for its tool is no reason to leave a device idle.
        if not (replica.agent_tokens and replica.active_tokens):
            return True
        spare = replica.room - (length - replica.hit)
        if spare >= min(_PLENTY * replica.capacity, _PLENTY_SESSIONS * replica.agent_tokens):
            return True
        is_late = waited_s > _LATE * prefill_s
        margin = min(_LATE_MARGIN * replica.capacity, replica.agent_tokens) if is_late else 0
        return spare >= margin and replica.pending_prefill_work <= _MAX_BACKLOG * work

    return [*filter(admits, replicas)]
