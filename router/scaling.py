"""How many replicas there should be."""

from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from replica.protocol.stats import EngineLoad

# Shares of a replica. The gap between the two is what keeps a steady load from flapping.
_ADD_ABOVE, _REMOVE_BELOW = 0.8, 0.6
_SUSTAINED_S = 2.0  # a shortage that passes sooner would be over before a replica had started
_LONGEST_HOLD = 10  # times the delay


class Rules(NamedTuple):
    least: int
    most: int
    target_ttft_s: float
    seats: int  # sequences that a replica runs at once
    down_delay_s: float


class Pressure(NamedTuple):
    """One replica's, or the sum over a fleet."""

    prefill_s: float = 0.0  # uncached, and waiting
    memory: float = 0.0  # the share of KV blocks in use; cached blocks are not load
    compute: float = 0.0  # seconds of arithmetic in each second
    sequences: float = 0.0
    queued: float = 0.0  # requests at the gateways that no replica has taken


def pressure_of(load: EngineLoad, compute: float) -> Pressure:
    memory = load.used_blocks / load.total_blocks
    return Pressure(load.backlog_s, memory, compute, load.running + load.waiting)


@dataclass
class History:
    time: float | None = None
    compute: float = 0.0  # smoothed
    short_since: float | None = None
    needed_at: dict[int, float] = field(default_factory=dict)  # when each size was last needed
    removed_at: float = float("-inf")
    hold_s: float = 0.0  # learned from bursts; it replaces the delay where it is longer


def decide(
    rules: Rules, history: History, now: float, running: int, target: int, pressure: Pressure
) -> int:
    """Return the new target, and bring `history` up to date. Replicas may still be starting."""
    elapsed, history.time = 0.0 if history.time is None else now - history.time, now
    weight = min(1.0, 4 * elapsed / rules.down_delay_s)
    history.compute += weight * (pressure.compute - history.compute)

    wanted = _needed(rules, running, pressure, _ADD_ABOVE)
    if wanted <= target:
        history.short_since = None
    elif history.short_since is None:
        history.short_since = now
    if history.short_since is not None and (
        not target or now - history.short_since >= _SUSTAINED_S
    ):
        _learn_hold(rules, history, now, target + 1)
        target, history.short_since = wanted, None

    # With enough replicas no prefill waits, so only their arithmetic shows that they are needed.
    kept = _needed(rules, running, pressure, _REMOVE_BELOW, history.compute)
    history.needed_at.update(dict.fromkeys(range(min(kept, target) + 1), now))
    spare_s = now - history.needed_at.setdefault(target, now)
    spare = spare_s >= max(rules.down_delay_s, history.hold_s)
    if spare and now - history.removed_at >= rules.down_delay_s / 4:
        target, history.removed_at = target - 1, now
    return max(rules.least, min(target, rules.most))


def _needed(
    rules: Rules, running: int, pressure: Pressure, share: float, compute: float = 0.0
) -> int:
    requests = pressure.sequences + pressure.queued
    # A backlog grows for as long as replicas are short, and so overstates how many are missing.
    backlog = pressure.prefill_s / rules.target_ttft_s * _ADD_ABOVE / share
    backlog = min(backlog, max(2 * running, running + 2))
    needed = max(backlog, max(pressure.memory, requests / rules.seats, compute) / share)
    # A request runs on one replica, however large it is.
    needed = max(min(ceil(needed), ceil(requests)), pressure.compute > 0)
    return max(rules.least, min(needed, rules.most))


def _learn_hold(rules: Rules, history: History, now: float, size: int) -> None:
    """If a replica is needed again soon after its removal, keep it across such gaps."""
    if size in history.needed_at:
        gap, longest = now - history.needed_at[size], _LONGEST_HOLD * rules.down_delay_s
        history.hold_s = min(max(history.hold_s, 1.5 * gap), longest) if gap < longest else 0.0
