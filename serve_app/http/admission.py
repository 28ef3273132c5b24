"""Bounds the requests that wait to start, wherever they wait."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from replica.settings import Settings
from router.view import FleetView
from serve_app.http.errors import ApiError

# Short prefills overtake a long one, so a backlog of fewer requests is no reason to refuse.
_ALWAYS_ADMITTED = 16
_MAX_RETRY_AFTER_S = 30


class AdmissionController:
    def __init__(self, settings: Settings, view: FleetView) -> None:
        self._max_queued, self._timeout_s = (
            settings.effective_max_queued_requests,
            settings.queue_timeout_s,
        )
        self._view = view
        self.num_queued = 0

    def check(self) -> None:
        """Refuse at once a request that has no room, or would likely wait in vain."""
        if self.num_queued < min(_ALWAYS_ADMITTED, self._max_queued):
            return
        loads = [stats.load for stats in self._view.snapshot().values()]
        backlog_s = min((load.backlog_s for load in loads), default=0.0)
        if self.num_queued >= self._max_queued or backlog_s > self._timeout_s / 2:
            retry_s = min(max(1, math.ceil(backlog_s / 2)), _MAX_RETRY_AFTER_S)
            raise ApiError(
                429,
                f"The server is overloaded: {self.num_queued} requests are waiting to start.",
                code="overloaded",
                headers={"retry-after": str(retry_s)},
            )

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Count a request as waiting for the length of the block, or refuse it."""
        self.check()
        self.num_queued += 1
        try:
            yield
        finally:
            self.num_queued -= 1
