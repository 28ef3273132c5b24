"""A gateway's calls to the MetricsAggregator: a Ray actor in a fleet, and an object otherwise."""

from typing import Any, Protocol

from serve_app.http.errors import ApiError
from serve_app.observability.aggregator import MetricsAggregator


class AggregatorUnreachable(ApiError):
    def __init__(self) -> None:
        super().__init__(503, "The gateways' counters cannot be gathered just now.")


class AggregatorClient(Protocol):
    reachable: bool  # at the last call

    async def call(self, method: str, *arguments: Any, timeout_s: float = ...) -> Any:
        """Call a method of MetricsAggregator, or raise AggregatorUnreachable."""


class InProcessAggregator:
    reachable = True

    def __init__(self) -> None:
        self._aggregator = MetricsAggregator()

    async def call(self, method: str, *arguments: Any, timeout_s: float = 0.0) -> Any:
        return getattr(self._aggregator, method)(*arguments)
