"""Ranks replicas for a request by its expected cost in seconds."""

import hashlib
import math
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from replica.protocol.costs import COPY_DELAY_S, TEMPLATE_TOKENS, prefill_work

_TYPICAL_OUTPUT_TOKENS = 64  # `max_tokens` is mostly a ceiling that is never reached
# Cost weights, relative to one token of queued prefill. `benchmarks simulate` tunes them.
_OWN_PREFILL_WEIGHT = 4  # a request's own prefill also delays later requests
_STREAM_DELAY_WEIGHT = 0.5  # for each stream that it delays
_HOST_LOAD_WEIGHT = 0.15  # for a token loaded from the host tier
_DUPLICATE_WEIGHT = 0.5  # a second copy of a token displaces some other token
_EVICTION_WEIGHT = 0.25  # the chance that an evicted token would have been reused
_SESSION_MEMORY_WEIGHT = 16  # for a token on a replica that requests and live sessions fill
_SESSION_EVICTION_WEIGHT = 4  # and for one that evicts a live session's
# In tokens of prefill: to load an adapter, and to wait for another adapter's slot.
ADAPTER_LOAD_TOKENS, ADAPTER_WAIT_TOKENS = 256, 4096
_FULLNESS_MARGIN = 0.1  # the share of capacity by which a cache counts as fuller than another
_SESSION_STREAMS = 2  # by which a session's replica may be busier than the cheapest


class Affinity(NamedTuple):
    """What a request's session says of where it should go."""

    key: bytes
    replica: str | None  # that had its last turn. None: this gateway has not seen the session.


@dataclass(frozen=True, slots=True)
class RoutingRequest:
    """What the ranking needs to know of a request."""

    prompt_tokens: int
    max_tokens: int | None
    prefix_key: int  # for rendezvous hashing; the same at every gateway
    peer_hit: int = 0  # leading tokens that could be copied from some replica
    affinity: Affinity | None = None
    store_hit: int = 0  # leading tokens that the KV store has
    is_agent_turn: bool = False  # so more will follow
    is_within_share: bool = False  # of the caches, so others' sessions are no reason to hold it


@dataclass(slots=True)
class Candidate:
    """A replica's state with respect to one request. Sizes are in tokens."""

    id: str
    hit: int  # the prompt's leading tokens that it has cached, or has been sent
    pending_prefill_work: float  # weighted as in `prefill_work`
    streams: float  # those whose readers would notice a delay
    stored_tokens: int  # in use or cached, in either tier
    capacity: int
    hardware: str
    prefill_s_per_token: float  # to prefill one token
    last_new_prefix_at: float  # when any gateway last sent it a new prefix
    on_host: int = 0  # the part of the hit that is in the host tier
    free_tokens: float = math.inf  # on the device, after the running and waiting sequences
    copy_s_per_token: float = math.inf  # to copy one token's KV from a peer
    crossover: float = math.inf  # see `prefill_work`
    store_s_per_token: float = math.inf  # to read one token's KV from the store
    store_delay_s: float = 0.0
    active_tokens: int = 0  # of the running and waiting sequences
    session_tokens: int = 0  # of agents' sessions that will be back when their tool has run
    agent_tokens: int = 0  # of those sessions, and of the agents' turns that it has now
    adapter_tokens: int = 0  # the cost of getting the request's adapter, if it lacks that
    is_crowded: bool = False  # other tenants fill its steps, though the request would overtake them

    @property
    def room(self) -> int:
        """The tokens that it can take without evicting a live session."""
        return self.capacity - self.active_tokens - self.session_tokens


class Fetch(NamedTuple):
    """A copy of a prefix to a replica, from a peer or from the store."""

    hit: int  # the replica's, after it
    seconds: float
    from_store: bool


def cost(
    request: RoutingRequest, replica: Candidate, prefill_s_per_token: float, output_tokens: int
) -> float:
    """The cost in seconds of sending the request to this replica."""
    hit, length = replica.hit, request.prompt_tokens
    work = prefill_work(hit, length, replica.crossover)
    transfer = _HOST_LOAD_WEIGHT * replica.on_host
    if (request.peer_hit > hit or request.store_hit > hit) and (
        fetch := plan_fetch(request, replica, prefill_s_per_token)
    ):
        work = prefill_work(fetch.hit, length, replica.crossover)
        transfer += fetch.seconds / prefill_s_per_token + _DUPLICATE_WEIGHT * (fetch.hit - hit)
    added = length - hit + output_tokens
    if request.is_agent_turn or replica.session_tokens:
        # A session keeps its memory for many turns, and one that it displaces is computed again.
        active, live = replica.active_tokens, replica.session_tokens
        needed = live + (active if request.is_agent_turn else min(active, live))
        transfer += _SESSION_MEMORY_WEIGHT * added * needed / replica.capacity
        transfer += _SESSION_EVICTION_WEIGHT * max(0, min(added, live, added - replica.room))
    overflow = replica.stored_tokens + added - replica.capacity
    # Conditionals, not min and max, which are slower: this runs for each replica and request.
    evicted = added if overflow > added else overflow if overflow > 0 else 0
    shortfall = added - replica.free_tokens if added > replica.free_tokens else 0
    return prefill_s_per_token * (
        replica.pending_prefill_work
        + _OWN_PREFILL_WEIGHT * work
        + transfer
        + replica.adapter_tokens
        + _STREAM_DELAY_WEIGHT * replica.streams * (work + output_tokens)
        + _EVICTION_WEIGHT * evicted
        + shortfall  # it would wait for other sequences to finish
    )


def plan_fetch(
    request: RoutingRequest, replica: Candidate, prefill_s_per_token: float | None = None
) -> Fetch | None:
    """The copy that the replica would make, if that beats computing. A peer's goes first."""
    token_s = prefill_s_per_token or replica.prefill_s_per_token
    for hit, delay_s, s_per_token, from_store in (
        (request.peer_hit, COPY_DELAY_S, replica.copy_s_per_token, False),
        (request.store_hit, replica.store_delay_s, replica.store_s_per_token, True),
    ):
        if hit > replica.hit:
            seconds = delay_s + (hit - replica.hit) * s_per_token
            if seconds < prefill_work(replica.hit, hit, replica.crossover) * token_s:
                return Fetch(hit, seconds, from_store)
    return None


def _token_s_by_hardware(candidates: list[Candidate]) -> dict[str, float]:
    """The median prefill time per token on each kind of hardware.

    With its own figure, a replica that was once measured as slow would get no work, and so would
    never be measured again.
    """
    return {
        hardware: median(
            replica.prefill_s_per_token for replica in candidates if replica.hardware == hardware
        )
        for hardware in {replica.hardware for replica in candidates}
    }


def costs(request: RoutingRequest, candidates: list[Candidate]) -> dict[str, float]:
    prefill_s_per_token = _token_s_by_hardware(candidates)
    output_tokens = min(_TYPICAL_OUTPUT_TOKENS, request.max_tokens or _TYPICAL_OUTPUT_TOKENS)
    return {
        r.id: cost(request, r, prefill_s_per_token[r.hardware], output_tokens) for r in candidates
    }


def rank(request: RoutingRequest, candidates: list[Candidate]) -> list[Candidate]:
    """Return the candidates, best first."""
    if not candidates:
        return []
    prefill_s_per_token, seconds = _token_s_by_hardware(candidates), costs(request, candidates)
    ranked = sorted(candidates, key=lambda replica: seconds[replica.id])
    # A hit this small counts as a tie, or a shared chat template would draw every new tenant.
    trivial_hit = max(min(TEMPLATE_TOKENS, request.prompt_tokens / 2), request.prompt_tokens / 20)
    best = ranked[0]
    limit = (
        seconds[best.id] + _OWN_PREFILL_WEIGHT * trivial_hit * prefill_s_per_token[best.hardware]
    )
    tied, others = list[Candidate](), list[Candidate]()
    for replica in ranked:
        # A fast copy nearly evens the costs, but is not worth making just to break a tie.
        is_tied = seconds[replica.id] <= limit and not (
            best.hit - replica.hit > trivial_hit and plan_fetch(request, replica)
        )
        (tied if is_tied else others).append(replica)
    min_fullness = min(replica.stored_tokens / replica.capacity for replica in tied)

    def is_fuller(replica: Candidate) -> bool:
        return replica.stored_tokens / replica.capacity > min_fullness + _FULLNESS_MARGIN

    home = None
    if affinity := request.affinity:
        eligible = tied if affinity.replica else [r for r in tied if not is_fuller(r)]
        home = _session_replica(affinity, eligible, best)

    def tie_break(replica: Candidate) -> tuple[bool, int, bool, bool, float, int, bytes]:
        # Replicas that are about as full take turns: full caches differ only by noise.
        return (
            replica is not home,
            replica.adapter_tokens,
            replica.is_crowded,
            is_fuller(replica),
            replica.last_new_prefix_at,
            replica.stored_tokens,
            _rendezvous(request.prefix_key, replica),
        )

    return sorted(tied, key=tie_break) + others


def _session_replica(
    affinity: Affinity, tied: list[Candidate], cheapest: Candidate
) -> Candidate | None:
    """The replica of a session's last turn, or else the one that any gateway would choose."""
    if affinity.replica:
        home = next((replica for replica in tied if replica.id == affinity.replica), None)
    else:
        home = min(tied, key=lambda replica: _rendezvous(affinity.key.hex(), replica))
    # A long prompt's ties are wide, and a hint is not worth that much.
    if home and home.hit + TEMPLATE_TOKENS >= cheapest.hit:
        return home if home.streams <= cheapest.streams + _SESSION_STREAMS else None
    return None


def _rendezvous(key: int | str, replica: Candidate) -> bytes:
    return hashlib.blake2b(f"{key} {replica.id}".encode(), digest_size=8).digest()
