"""Bounds the requests that wait to start, wherever they wait."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from replica.settings import Settings
from router.view import FleetView
from serve_app.http.errors import ApiError

_FEW = 16  # short prefills overtake a long one, so a backlog of few requests is no reason to refuse
_LONGEST_RETRY_S = 30


class AdmissionController:
    def __init__(self, settings: Settings, view: FleetView) -> None:
        self._most, self._timeout_s = (
            settings.effective_max_queued_requests,
            settings.queue_timeout_s,
        )
        self._view = view
        self.queued = 0

    def check(self) -> None:
        """Refuse at once a request that has no room, or would likely wait in vain."""
        if self.queued < min(_FEW, self._most):
            return
        loads = [stats.load for stats in self._view.snapshot().values()]
        backlog_s = min((load.backlog_s for load in loads), default=0.0)
        if self.queued >= self._most or backlog_s > self._timeout_s / 2:
            retry_s = min(max(1, math.ceil(backlog_s / 2)), _LONGEST_RETRY_S)
            raise ApiError(
                429,
                f"The server is overloaded: {self.queued} requests are waiting to start.",
                code="overloaded",
                headers={"retry-after": str(retry_s)},
            )

    @contextmanager
    def place(self) -> Iterator[None]:
        self.check()
        self.queued += 1
        try:
            yield
        finally:
            self.queued -= 1
