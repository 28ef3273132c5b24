"""Counts what each tenant uses of its limits, from what the gateways report."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from serve_app.tenants.tenant import Limits

SILENT_S = 5  # after this, a gateway's open requests and its gauges no longer count


class UsageReport(NamedTuple):
    gateway: str
    tenant: str
    limits: Limits
    open_requests: int  # at that gateway
    tokens: int  # charged since its last report. It is negative if an estimate was too high.
    wants_another: bool = False


class Standing(NamedTuple):
    """A tenant's, before the request that it may have asked for."""

    limits: Limits
    open_requests: int
    used_tokens: float  # which drain at the rate of its limit

    @property
    def has_tokens(self) -> bool:
        """One is enough to start with: a request's cost is known only later, and is then owed."""
        limit = self.limits.tokens_per_minute
        return limit is None or self.used_tokens <= limit - 1

    @property
    def has_room(self) -> bool:
        limit = self.limits.max_concurrent
        return self.has_tokens and (limit is None or self.open_requests < limit)


@dataclass
class _Account:
    used_tokens: float = 0.0
    updated_at: float = 0.0
    tokens_per_minute: int = 0
    # By gateway, each with the time of its report.
    open_requests: dict[str, tuple[int, float]] = field(default_factory=dict)


class Ledger:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._accounts, self._clock = defaultdict[str, _Account](_Account), clock

    def update(self, report: UsageReport) -> Standing:
        """If it wants another request and has room for it, that counts as open from now on."""
        account, now = self._accounts[report.tenant], self._clock()
        limit = report.limits.tokens_per_minute or 0
        if limit < account.tokens_per_minute:  # or a lower limit would owe for what was allowed
            account.used_tokens *= limit / account.tokens_per_minute
        account.tokens_per_minute = limit
        drained = limit * (now - account.updated_at) / 60
        account.used_tokens = max(0.0, max(0.0, account.used_tokens - drained) + report.tokens)
        account.updated_at = now
        others = {
            gateway: (count, when)
            for gateway, (count, when) in account.open_requests.items()
            if gateway != report.gateway and now - when < SILENT_S
        }
        total = report.open_requests + sum(count for count, _ in others.values())
        standing = Standing(report.limits, total, account.used_tokens)
        own = report.open_requests + (report.wants_another and standing.has_room)
        account.open_requests = others | {report.gateway: (own, now)}
        return standing
