"""Ranks replicas for a request by its expected cost in seconds."""

import hashlib
from dataclasses import dataclass
from statistics import median

from replica.protocol import TEMPLATE_TOKENS

_TYPICAL_ANSWER = 64  # tokens; `max_tokens` is mostly a ceiling that is never reached
_STREAM_DELAY = 0.25  # the weight of delaying one stream, against delaying a first token
_EVICTED_REUSE = 0.25  # the chance that an evicted token would have been asked for again
_CLEARLY_FULLER = 0.1  # of a cache's capacity


@dataclass(frozen=True, slots=True)
class Demand:
    prompt_tokens: int
    max_tokens: int | None
    key: int  # names the prefix; the same at every gateway


@dataclass(frozen=True, slots=True)
class Candidate:
    """A replica, as one request finds it. Sizes are in tokens."""

    id: str
    hit: int
    queued_prefill: int
    streams: int
    held: int
    capacity: int
    hardware: str
    token_s: float
    placed_at: float  # when any gateway last sent it a new prefix


def cost(demand: Demand, replica: Candidate) -> float:
    """The cost in tokens of prefill."""
    uncached = demand.prompt_tokens - replica.hit
    added = uncached + min(_TYPICAL_ANSWER, demand.max_tokens or _TYPICAL_ANSWER)
    evicted = min(added, max(0, replica.held + added - replica.capacity))
    return (
        replica.queued_prefill
        + 2 * uncached  # once for this request, and once for those that queue behind it
        + _STREAM_DELAY * replica.streams * added
        + _EVICTED_REUSE * evicted
    )


def rank(demand: Demand, candidates: list[Candidate]) -> list[Candidate]:
    """Return the candidates, best first."""
    if not candidates:
        return []
    # Like replicas share one speed. Otherwise one that was once measured as slow would get no
    # work, and so never be measured again.
    speeds = {
        hardware: median(replica.token_s for replica in candidates if replica.hardware == hardware)
        for hardware in {replica.hardware for replica in candidates}
    }
    costs = {r.id: cost(demand, r) * speeds[r.hardware] for r in candidates}
    ranked = sorted(candidates, key=lambda replica: costs[replica.id])
    # A hit this small decides nothing, or one template block would draw every new tenant.
    trivial = max(min(TEMPLATE_TOKENS, demand.prompt_tokens / 2), demand.prompt_tokens / 10)
    limit = costs[ranked[0].id] + 2 * trivial * speeds[ranked[0].hardware]
    tied = [replica for replica in ranked if costs[replica.id] <= limit]
    least = min(replica.held / replica.capacity for replica in tied)

    def tie_break(replica: Candidate) -> tuple[bool, float, int, bytes]:
        # Replicas that are about as full take turns: once all are full, what they hold is noise.
        fuller = replica.held / replica.capacity > least + _CLEARLY_FULLER
        rendezvous = hashlib.blake2b(f"{demand.key} {replica.id}".encode(), digest_size=8).digest()
        return fuller, replica.placed_at, replica.held, rendezvous

    return sorted(tied, key=tie_break) + ranked[len(tied) :]
