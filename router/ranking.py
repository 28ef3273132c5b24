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


def cost(
    request: RoutingRequest, replica: Candidate, prefill_s_per_token: float, output_tokens: int
) -> float:
    """The cost in seconds of sending the request to this replica."""
    hit, length = replica.hit, request.prompt_tokens
    work = prefill_work(hit, length, replica.crossover)
    transfer = _HOST_LOAD_WEIGHT * replica.on_host
    if request.peer_hit > hit:
        saved = prefill_work(hit, request.peer_hit, replica.crossover)
        copy_cost = _copy_time_s(request, replica) / prefill_s_per_token
        if copy_cost < saved:
            work -= saved
            transfer = transfer + copy_cost + _DUPLICATE_WEIGHT * (request.peer_hit - hit)
    added = length - hit + output_tokens
    overflow = replica.stored_tokens + added - replica.capacity
    # Conditionals, not min and max, which are slower: this runs for each replica and request.
    evicted = added if overflow > added else overflow if overflow > 0 else 0
    shortfall = added - replica.free_tokens if added > replica.free_tokens else 0
    return prefill_s_per_token * (
        replica.pending_prefill_work
        + _OWN_PREFILL_WEIGHT * work
        + transfer
        + _STREAM_DELAY_WEIGHT * replica.streams * (work + output_tokens)
        + _EVICTION_WEIGHT * evicted
        + shortfall  # it would wait for other sequences to finish
    )


def copy_pays(request: RoutingRequest, replica: Candidate) -> bool:
    """Whether the replica would copy the peer's longer prefix faster than it would compute it."""
    saved_s = (
        prefill_work(replica.hit, request.peer_hit, replica.crossover) * replica.prefill_s_per_token
    )
    return request.peer_hit > replica.hit and _copy_time_s(request, replica) < saved_s


def _copy_time_s(request: RoutingRequest, replica: Candidate) -> float:
    return COPY_DELAY_S + (request.peer_hit - replica.hit) * replica.copy_s_per_token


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
            best.hit - replica.hit > trivial_hit and copy_pays(request, replica)
        )
        (tied if is_tied else others).append(replica)
    min_fullness = min(replica.stored_tokens / replica.capacity for replica in tied)

    def is_fuller(replica: Candidate) -> bool:
        return replica.stored_tokens / replica.capacity > min_fullness + _FULLNESS_MARGIN

    home = None
    if affinity := request.affinity:
        eligible = tied if affinity.replica else [r for r in tied if not is_fuller(r)]
        home = _session_replica(affinity, eligible, best)

    def tie_break(replica: Candidate) -> tuple[bool, bool, float, int, bytes]:
        # Replicas that are about as full take turns: full caches differ only by noise.
        return (
            replica is not home,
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
