"""Orders a request's candidates under a routing policy, and says why."""

from typing import NamedTuple

from replica.protocol.costs import TEMPLATE_TOKENS
from router.admission import admitting
from router.ranking import Candidate, RoutingRequest, costs, plan_fetch, rank
from router.replica_state import RoutingDecision


class ReplicaEstimate(NamedTuple):
    """One replica's row in a dry run of the routing. Sizes are in tokens."""

    id: str
    hit: int
    on_host: int
    copied: int  # its hit after a copy from a peer, or 0 if it would make none
    cost_s: float


def order(
    request: RoutingRequest, candidates: list[Candidate], policy: str, turn: int
) -> list[Candidate]:
    """The best first. `turn` counts the requests routed so far."""
    if policy == "round_robin":
        turn %= len(candidates)
        return candidates[turn:] + candidates[:turn]
    ranked = rank(request, candidates)
    if any(candidate.agent_tokens for candidate in candidates):
        with_room = {c.id for c in admitting(request, candidates, 0.0)}
        ranked.sort(key=lambda candidate: candidate.id not in with_room)
    return ranked


def decision_of(ranked: list[Candidate], policy: str) -> RoutingDecision:
    if policy == "round_robin":
        return "round_robin"
    longest = max(candidate.hit for candidate in ranked)
    if longest <= TEMPLATE_TOKENS:
        return "new"
    return "prefix" if ranked[0].hit == longest else "load"


def estimates(request: RoutingRequest, ranked: list[Candidate]) -> list[ReplicaEstimate]:
    seconds, rows = costs(request, ranked), []
    for replica in ranked:
        fetch = plan_fetch(request, replica)
        copied = fetch.hit if fetch and not fetch.from_store else 0
        rows.append(
            ReplicaEstimate(replica.id, replica.hit, replica.on_host, copied, seconds[replica.id])
        )
    return rows
