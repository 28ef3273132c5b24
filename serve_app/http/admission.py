"""Bounds the requests that wait to start, wherever they wait, and the choices that are open."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from replica.protocol.requests import NO_TENANT, TenantShare
from replica.settings import Settings
from router.view import FleetView
from serve_app.http.errors import ApiError
from serve_app.http.limits import CHOICES

# Short prefills overtake a long one, so a backlog of fewer requests is no reason to refuse.
_ALWAYS_ADMITTED = 16
_MAX_RETRY_AFTER_S = 30
_MIN_OPEN_CHOICES = 4 * CHOICES


class AdmissionController:
    def __init__(self, settings: Settings, view: FleetView) -> None:
        self._max_queued, self._timeout_s = (
            settings.effective_max_queued_requests,
            settings.queue_timeout_s,
        )
        self._view = view
        self._max_choices, self._num_choices = max(_MIN_OPEN_CHOICES, 128 * self._max_queued), 0
        self.num_queued = 0
        self.is_stopping = False

    def check(self, tenant: TenantShare = NO_TENANT) -> None:
        """Refuse at once a request that has no room, or would likely wait in vain."""
        if self.is_stopping:
            raise server_stopping()
        if self.num_queued < min(_ALWAYS_ADMITTED, self._max_queued):
            return
        loads = [stats.load for stats in self._view.snapshot().values()]
        backlog_s = min((load.backlog_s for load in loads), default=0.0)
        if self.num_queued >= self._max_queued or backlog_s > self._timeout_s / 2:
            retry_s = min(max(1, math.ceil(backlog_s / 2)), _MAX_RETRY_AFTER_S)
            raise _overloaded(f"{self.num_queued} requests are waiting to start", retry_s)

    @contextmanager
    def queued(self, tenant: TenantShare = NO_TENANT) -> Iterator[None]:
        """Count a request as waiting for the length of the block, or refuse it."""
        self.check(tenant)
        self.num_queued += 1
        try:
            yield
        finally:
            self.num_queued -= 1

    @contextmanager
    def choices(self, count: int, tenant: TenantShare = NO_TENANT) -> Iterator[None]:
        """Count a request's choices for the length of the block.

        Too many refuse only a request that has several, so a batch job locks nobody else out.
        """
        if count > 1 and self._num_choices + count > self._max_choices:
            raise _overloaded(f"it is working on {self._num_choices} choices", retry_s=5)
        self._num_choices += count
        try:
            yield
        finally:
            self._num_choices -= count


def server_stopping() -> ApiError:
    return ApiError(503, "The server is stopping.", code="server_stopping")


def _overloaded(reason: str, retry_s: int) -> ApiError:
    message = f"The server is overloaded: {reason}."
    return ApiError(429, message, code="overloaded", headers={"retry-after": str(retry_s)})
