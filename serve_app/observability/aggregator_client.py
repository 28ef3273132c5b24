"""A gateway's calls to the MetricsAggregator: a Ray actor in a fleet, and an object otherwise."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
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
    """Runs the aggregator on a thread, because the event loop carries the answers."""

    def __init__(self) -> None:
        self._aggregator, self._thread = MetricsAggregator(), ThreadPoolExecutor(1)
        self.reachable = True

    async def call(self, method: str, *arguments: Any, timeout_s: float = 5.0) -> Any:
        result = self._thread.submit(getattr(self._aggregator, method), *arguments)
        try:
            async with asyncio.timeout(timeout_s):  # `wait_for` can swallow a cancellation
                return await asyncio.wrap_future(result)
        except TimeoutError:
            raise AggregatorUnreachable from None
