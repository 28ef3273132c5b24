"""Holds a long uncached prompt back while it would evict agents' sessions that are about to return.

Letting every session in would make each evict the next, and the fleet would do little but compute
prompts again. So most stay whole, and the few that do not fit wait.
"""

from replica.protocol.costs import prefill_work
from router.ranking import Candidate, RoutingRequest, plan_fetch

# A request is held only if it must compute this part of its prompt, and of a replica's cache.
_UNCACHED_SHARE, _CACHE_SHARE = 0.3, 0.02
_MAX_WAIT = 20  # times its own prefill
# One that has waited this many times its prefill is late anyway, and leaves a margin to others.
_LATE, _MARGIN = 2, 2
_PP = [1]


def admitting(
    request: RoutingRequest, replicas: list[Candidate], waited_s: float
) -> list[Candidate]:
    """The replicas that may be sent the request now."""
    best, length = max(replicas, key=lambda replica: replica.hit), request.prompt_tokens
    fetch = plan_fetch(request, best)
    hit = fetch.hit if fetch else best.hit
    prefill_s = prefill_work(hit, length, best.crossover) * best.prefill_s_per_token
    is_small = length - hit <= max(_UNCACHED_SHARE * length, _CACHE_SHARE * best.capacity)
    if is_small or waited_s > _MAX_WAIT * prefill_s:
        return replicas
    margin = _MARGIN if waited_s > _LATE * prefill_s else 0
    return [
        r
        for r in replicas
        # Memory that waits for a tool is no reason to leave a device idle.
        if not r.active_tokens
        or (
            r.room - (length - r.hit) >= margin * min(r.active_tokens, r.session_tokens)
            and r.pending_prefill_work * r.prefill_s_per_token < _PP[0]
        )
    ]
