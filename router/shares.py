"""What a replica's load means to one tenant, given that the replica shares itself by weight."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from replica.protocol.requests import TenantShare
from replica.protocol.stats import EngineLoad, TenantLoad

_MARGIN = 1.1  # by which another tenant must be better off, for one to claim a part of its replica


class FeltLoad(NamedTuple):
    """The part of a replica's load that a tenant's new request would not overtake."""

    prefill_work: float
    sequences: float


def felt_load(
    total: FeltLoad, tenants: Mapping[str, TenantLoad], tenant: TenantShare, own_work: float
) -> FeltLoad:
    """While a tenant's own load is served, each other gets as much for each unit of weight.

    `own_work` is the new request's. Tenants that are too small to be listed count in full.
    """
    own = tenants.get(tenant.name) or TenantLoad(tenant.weight)
    work_level = (own.prefill_work + own_work) / tenant.weight
    sequence_level = (own.sequences + 1) / tenant.weight
    work, sequences = total
    for name, other in tenants.items():
        if name != tenant.name:
            work -= max(0.0, other.prefill_work - work_level * other.weight)
            sequences -= max(0.0, other.sequences - sequence_level * other.weight)
    return FeltLoad(max(0.0, work), max(0.0, sequences))


def backlog_s(load: EngineLoad, tenant: TenantShare) -> float:
    """The time until a replica has computed a tenant's pending prefill, beside the others'."""
    if not ((own := load.tenants.get(tenant.name)) and own.prefill_work > 0):
        return 0.0
    total = FeltLoad(load.pending_prefill_work, 0)
    felt = felt_load(total, load.tenants, tenant, own_work=0)
    return load.backlog_s * felt.prefill_work / total.prefill_work


def claims(loads: Mapping[str, EngineLoad]) -> dict[str, set[str]]:
    """By replica, the tenants that wait elsewhere and get less for their weight than one there.

    A prefix is dear to move for one request, so without this each could stay on its own replica.
    """
    waiting = {
        replica: {name: own.weight for name, own in load.tenants.items() if own.is_waiting}
        for replica, load in loads.items()
    }
    served = defaultdict[str, float](float)  # replicas for each unit of weight
    for weights in waiting.values():
        total = sum(weights.values())
        for name in weights:
            served[name] += 1 / total
    found = {}
    for replica, weights in waiting.items():
        best = max((served[name] for name in weights), default=0.0)
        found[replica] = {name for name in served.keys() - weights if _MARGIN * served[name] < best}
    return found


def is_within_share(loads: Iterable[EngineLoad], tenant: TenantShare, added_blocks: int) -> bool:
    """Whether, with these blocks more, it needs no more than its share of the fleet's caches.

    It is False where no other tenant is, since nobody then takes its share.
    """
    weights, capacity, blocks = {tenant.name: tenant.weight}, 0, added_blocks
    for load in loads:
        capacity += load.total_blocks + load.host_blocks
        for name, other in load.tenants.items():
            weights.setdefault(name, other.weight)
            blocks += other.blocks if name == tenant.name else 0
    return len(weights) > 1 and blocks <= capacity * tenant.weight / sum(weights.values())
