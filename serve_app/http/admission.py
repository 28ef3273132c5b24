"""Bounds the requests that wait to start, wherever they wait, and the choices that are open.

With tenants, an overloaded gateway refuses only those that are over their weighted shares.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from replica.protocol.requests import NO_TENANT, TenantShare
from replica.protocol.stats import EngineLoad
from replica.settings import Settings
from router import shares
from router.view import FleetView
from serve_app.http.errors import ApiError
from serve_app.http.limits import CHOICES
from serve_app.http.rate_headers import rate_limit_headers

# Short prefills overtake a long one, so a backlog of fewer requests is no reason to refuse.
_ALWAYS_ADMITTED = 16
_MAX_RETRY_AFTER_S = 30
_MIN_OPEN_CHOICES = 4 * CHOICES
# A tenant gets this many refusals at once in each period. The rest come a period late.
_PROMPT_REFUSALS, _PERIOD_S = 20, 1.0
_MAX_PAUSED = 800  # within what Serve lets a gateway have open


class _SharedLimit:
    """A count that anybody may take to its limit, and a tenant within its share to twice that."""

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self.counts = Counter[str]()  # none is 0
        self._weights: dict[str, float] = {}  # of those

    def share(self, tenant: TenantShare) -> float:
        """Among the tenants that hold some. It shrinks as room runs out, to leave some."""
        others = sum(self._weights.values()) - self._weights.get(tenant.name, 0)
        weighted = self.limit * tenant.weight / (tenant.weight + others)
        return max(0, min(max(1, weighted), 2 * self.limit - self.total))

    def has_room(self, tenant: TenantShare, count: int) -> bool:
        is_spare = self.total + count <= self.limit
        return is_spare or self.counts[tenant.name] + count <= self.share(tenant)

    @contextmanager
    def hold(self, tenant: TenantShare, count: int) -> Iterator[None]:
        self.total += count
        self.counts[tenant.name] += count
        self._weights[tenant.name] = tenant.weight
        try:
            yield
        finally:
            self.total -= count
            self.counts[tenant.name] -= count
            if not self.counts[tenant.name]:
                del self.counts[tenant.name], self._weights[tenant.name]


class AdmissionController:
    def __init__(
        self, settings: Settings, view: FleetView, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._view, self._clock, self._has_tenants = view, clock, bool(settings.tenants_file)
        self._max_backlog_s = settings.queue_timeout_s / 2
        self._queue = _SharedLimit(settings.effective_max_queued_requests)
        self._choices = _SharedLimit(max(_MIN_OPEN_CHOICES, 128 * self._queue.limit))
        self._refusals, self._period_began = Counter[str](), -math.inf  # by tenant
        self._num_paused = 0
        self.is_stopping = False

    @property
    def num_queued(self) -> int:
        return self._queue.total

    def check(self, tenant: TenantShare = NO_TENANT) -> None:
        """Refuse at once a request that has no room, or would likely wait in vain."""
        if self.is_stopping:
            raise server_stopping()
        if retry_s := self._retry_s(tenant):
            reason = f"{self.num_queued} requests are waiting to start"
            raise self._overloaded(reason, retry_s, tenant, self._queue)

    def pause_s(self, tenant: TenantShare) -> float:
        """How long a request should wait before its `check`.

        Clients that retry a 429 at once would otherwise take all of the gateway's time.
        """
        if not (self._has_tenants and self._retry_s(tenant)):
            return 0.0
        if (now := self._clock()) - self._period_began >= _PERIOD_S:
            self._refusals, self._period_began = Counter(), now
        self._refusals[tenant.name] += 1
        return _PERIOD_S if self._refusals[tenant.name] > _PROMPT_REFUSALS else 0.0

    async def pace(self, tenant: TenantShare) -> None:
        """Wait for `pause_s`, unless too many already do."""
        if self._num_paused < _MAX_PAUSED and (pause_s := self.pause_s(tenant)):
            self._num_paused += 1
            try:
                await asyncio.sleep(pause_s)
            finally:
                self._num_paused -= 1

    @contextmanager
    def queued(self, tenant: TenantShare = NO_TENANT) -> Iterator[None]:
        """Count a request as waiting for the length of the block, or refuse it."""
        self.check(tenant)
        with self._queue.hold(tenant, 1):
            yield

    @contextmanager
    def choices(self, count: int, tenant: TenantShare = NO_TENANT) -> Iterator[None]:
        """Count a request's choices for the length of the block.

        Too many refuse only a request that has several, so a batch job locks nobody else out.
        """
        if count > 1 and not self._choices.has_room(tenant, count):
            reason = f"it is working on {self._choices.total} choices"
            raise self._overloaded(reason, 5, tenant, self._choices)
        with self._choices.hold(tenant, count):
            yield

    def _retry_s(self, tenant: TenantShare) -> int:
        """When a request that must be refused should come again, or else 0."""
        queue = self._queue
        if queue.total < min(_ALWAYS_ADMITTED, queue.limit):
            return 0
        loads = self._view.responsive_loads()
        backlog_s = min((self._backlog_s(load, tenant) for load in loads), default=0.0)
        if queue.has_room(tenant, 1) and backlog_s <= self._max_backlog_s:
            return 0
        return min(max(1, math.ceil(backlog_s / 2)), _MAX_RETRY_AFTER_S)

    def _backlog_s(self, load: EngineLoad, tenant: TenantShare) -> float:
        """A replica's report has what came through every gateway."""
        return shares.backlog_s(load, tenant) if self._has_tenants else load.backlog_s

    def _overloaded(
        self, reason: str, retry_s: int, tenant: TenantShare, limit: _SharedLimit
    ) -> ApiError:
        headers = {"retry-after": str(retry_s)}
        if self._has_tenants:
            reason += f", and your {limit.counts[tenant.name]} leave no room in your share"
            headers |= rate_limit_headers("requests", self._queue.share(tenant), 0, retry_s)
        message = f"The server is overloaded: {reason}."
        return ApiError(429, message, code="overloaded", headers=headers)


def server_stopping() -> ApiError:
    return ApiError(503, "The server is stopping.", code="server_stopping")
