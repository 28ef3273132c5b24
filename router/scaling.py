"""The autoscaling rule: how many replicas the fleet should have."""

from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from replica.protocol.stats import EngineLoad

# Utilization thresholds. The gap between the two keeps a steady load from flapping.
_SCALE_UP_ABOVE, _SCALE_DOWN_BELOW = 0.8, 0.6
_SUSTAINED_S = 2.0  # a shortage that passes sooner would be over before a replica had started
_MAX_HOLD = 10  # times `down_delay_s`


class ScalingConfig(NamedTuple):
    min_replicas: int
    max_replicas: int
    target_ttft_s: float
    max_num_seqs: int  # for each replica
    down_delay_s: float


class Pressure(NamedTuple):
    """The load signals of one replica, or their sums over a fleet."""

    prefill_s: float = 0.0  # the time to compute the pending prefill
    memory: float = 0.0  # the share of KV blocks in use; cached blocks are not load
    compute: float = 0.0  # seconds of compute in each second
    sequences: float = 0.0
    queued: float = 0.0  # requests at the gateways that no replica has taken
    session_memory: float = 0.0  # the share of both tiers that running turns and `sessions` need
    sessions: float = 0.0  # live between two turns, or held back at a gateway


def pressure_of(load: EngineLoad, compute: float) -> Pressure:
    memory = load.used_blocks / load.total_blocks
    needed = load.used_blocks + load.session_blocks + load.held_blocks
    return Pressure(
        prefill_s=load.backlog_s,
        memory=memory,
        compute=compute,
        sequences=load.running + load.waiting,
        session_memory=needed / (load.total_blocks + load.host_blocks),
        sessions=load.sessions + load.held_requests,
    )


@dataclass
class History:
    """What the rule remembers between decisions."""

    time: float | None = None
    compute: float = 0.0  # smoothed
    overloaded_since: float | None = None
    needed_at: dict[int, float] = field(default_factory=dict)  # when each size was last needed
    removed_at: float = float("-inf")
    hold_s: float = 0.0  # learned from bursts; it replaces `down_delay_s` if it is longer


def decide(
    rules: ScalingConfig,
    history: History,
    now: float,
    running: int,
    target: int,
    pressure: Pressure,
) -> int:
    """Return the new target, and update `history`. While replicas start, `running` < `target`."""
    elapsed = 0.0 if history.time is None else now - history.time
    history.time = now
    weight = min(1.0, 4 * elapsed / rules.down_delay_s)
    history.compute += weight * (pressure.compute - history.compute)

    desired = _replicas_needed(rules, running, pressure, _SCALE_UP_ABOVE)
    if desired <= target:
        history.overloaded_since = None
    elif history.overloaded_since is None:
        history.overloaded_since = now
    if history.overloaded_since is not None and (
        not target or now - history.overloaded_since >= _SUSTAINED_S
    ):
        _learn_hold(rules, history, now, target + 1)
        target, history.overloaded_since = desired, None

    # With enough replicas no prefill waits, so only their compute shows that they are needed.
    kept = _replicas_needed(rules, running, pressure, _SCALE_DOWN_BELOW, history.compute)
    history.needed_at.update(dict.fromkeys(range(min(kept, target) + 1), now))
    surplus_s = now - history.needed_at.setdefault(target, now)
    has_surplus = surplus_s >= max(rules.down_delay_s, history.hold_s)
    if has_surplus and now - history.removed_at >= rules.down_delay_s / 4:
        target, history.removed_at = target - 1, now
    return max(rules.min_replicas, min(target, rules.max_replicas))


def _replicas_needed(
    rules: ScalingConfig, running: int, pressure: Pressure, utilization: float, compute: float = 0.0
) -> int:
    """The replicas needed to keep each one's utilization at or below `utilization`."""
    requests = pressure.sequences + pressure.queued
    # A backlog grows for as long as replicas are short, and so overstates how many are missing.
    backlog = pressure.prefill_s / rules.target_ttft_s * _SCALE_UP_ABOVE / utilization
    backlog = min(backlog, max(2 * running, running + 2))
    memory = max(pressure.memory, pressure.session_memory)
    needed = max(backlog, max(memory, requests / rules.max_num_seqs, compute) / utilization)
    # A request or a session is on one replica, however large it is.
    needed = max(min(ceil(needed), ceil(requests + pressure.sessions)), pressure.compute > 0)
    return max(rules.min_replicas, min(needed, rules.max_replicas))


def _learn_hold(rules: ScalingConfig, history: History, now: float, size: int) -> None:
    """If a replica is needed again soon after its removal, delay scale-down across such gaps."""
    if size in history.needed_at:
        gap, max_hold_s = now - history.needed_at[size], _MAX_HOLD * rules.down_delay_s
        history.hold_s = (
            min(max(history.hold_s, 1.5 * gap), max_hold_s) if gap < max_hold_s else 0.0
        )
