"""Ranks replicas for a request by its expected cost in seconds."""

import hashlib
import math
from dataclasses import dataclass
from statistics import median

from replica.protocol.costs import COPY_DELAY_S, TEMPLATE_TOKENS, prefill_work

_TYPICAL_ANSWER = 64  # tokens; `max_tokens` is mostly a ceiling that is never reached
# Weights, against a token of prefill that a request waits behind. `benchmarks simulate` tunes them.
_OWN_WORK = 4  # it also delays those who come later
_STREAM_DELAY = 0.5  # for each stream
_FROM_HOST = 0.15
_DUPLICATE = 0.5  # a second copy of a token takes the place of some other
_EVICTED_REUSE = 0.25  # the chance that an evicted token would have been asked for again
_CLEARLY_FULLER = 0.1  # of a cache's capacity


@dataclass(frozen=True, slots=True)
class Demand:
    prompt_tokens: int
    max_tokens: int | None
    key: int  # names the prefix; the same at every gateway
    held: int = 0  # tokens that some replica could be asked for


@dataclass(slots=True)
class Candidate:
    """A replica, as one request finds it. Sizes are in tokens."""

    id: str
    hit: int
    queued_prefill: float  # as `prefill_work`
    streams: float  # that would feel a delay
    held: int
    capacity: int
    hardware: str
    token_s: float
    placed_at: float  # when any gateway last sent it a new prefix
    on_host: int = 0  # of the hit
    room: float = math.inf  # on the device, beside the sequences that run and wait
    copy_s: float = math.inf  # for a token from a peer
    crossover: float = math.inf


def cost(demand: Demand, replica: Candidate, token_s: float, answer: int) -> float:
    """The cost in seconds, for an answer of that many tokens."""
    hit, length = replica.hit, demand.prompt_tokens
    work, fetching = prefill_work(hit, length, replica.crossover), _FROM_HOST * replica.on_host
    if demand.held > hit:
        saved = prefill_work(hit, demand.held, replica.crossover)
        copying = _copy_s(demand, replica) / token_s
        if copying < saved:
            work, fetching = work - saved, fetching + copying + _DUPLICATE * (demand.held - hit)
    added = length - hit + answer
    spilled = replica.held + added - replica.capacity
    return token_s * (
        replica.queued_prefill
        + _OWN_WORK * work
        + fetching
        + _STREAM_DELAY * replica.streams * (work + answer)
        + _EVICTED_REUSE * (added if spilled > added else spilled if spilled > 0 else 0)
        + (added - replica.room if added > replica.room else 0)  # it would wait for others to end
    )


def copy_pays(demand: Demand, replica: Candidate) -> bool:
    saved_s = prefill_work(replica.hit, demand.held, replica.crossover) * replica.token_s
    return demand.held > replica.hit and _copy_s(demand, replica) < saved_s


def _copy_s(demand: Demand, replica: Candidate) -> float:
    return COPY_DELAY_S + (demand.held - replica.hit) * replica.copy_s


def _speeds(candidates: list[Candidate]) -> dict[str, float]:
    """Like replicas share one. Otherwise one that was once measured as slow would get no work, and
    so never be measured again."""
    return {
        hardware: median(replica.token_s for replica in candidates if replica.hardware == hardware)
        for hardware in {replica.hardware for replica in candidates}
    }


def costs(demand: Demand, candidates: list[Candidate]) -> dict[str, float]:
    speeds, answer = _speeds(candidates), min(_TYPICAL_ANSWER, demand.max_tokens or _TYPICAL_ANSWER)
    return {r.id: cost(demand, r, speeds[r.hardware], answer) for r in candidates}


def rank(demand: Demand, candidates: list[Candidate]) -> list[Candidate]:
    """Return the candidates, best first."""
    if not candidates:
        return []
    speeds, seconds = _speeds(candidates), costs(demand, candidates)
    ranked = sorted(candidates, key=lambda replica: seconds[replica.id])
    # A hit this small decides nothing, or one template block would draw every new tenant.
    trivial = max(min(TEMPLATE_TOKENS, demand.prompt_tokens / 2), demand.prompt_tokens / 20)
    limit = seconds[ranked[0].id] + _OWN_WORK * trivial * speeds[ranked[0].hardware]
    tied, others = list[Candidate](), list[Candidate]()
    for replica in ranked:
        # A quick copy nearly evens the costs, but is not worth making just to take turns.
        is_tied = seconds[replica.id] <= limit and not (
            ranked[0].hit - replica.hit > trivial and copy_pays(demand, replica)
        )
        (tied if is_tied else others).append(replica)
    least = min(replica.held / replica.capacity for replica in tied)

    def tie_break(replica: Candidate) -> tuple[bool, float, int, bytes]:
        # Replicas that are about as full take turns: once all are full, what they hold is noise.
        fuller = replica.held / replica.capacity > least + _CLEARLY_FULLER
        rendezvous = hashlib.blake2b(f"{demand.key} {replica.id}".encode(), digest_size=8).digest()
        return fuller, replica.placed_at, replica.held, rendezvous

    return sorted(tied, key=tie_break) + others
