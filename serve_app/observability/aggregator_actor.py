"""The AggregatorClient of a fleet, whose gateways share one actor."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray import serve
from ray.exceptions import RayError

from serve_app.observability.aggregator_client import AggregatorUnreachable

ACTOR_NAME = "aggregator"


class ActorAggregator:
    def __init__(self) -> None:
        self._actor: Any = None
        self._thread = ThreadPoolExecutor(1)  # a lookup blocks for as long as the head is away
        self.reachable = True

    async def call(self, method: str, *arguments: Any, timeout_s: float = 5.0) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                if self._actor is None:
                    lookup = self._thread.submit(serve.get_deployment_actor, ACTOR_NAME)
                    self._actor = await asyncio.wrap_future(lookup)
                result = await getattr(self._actor, method).remote(*arguments)
        except (RayError, TimeoutError, ValueError):  # the last while Serve is making it anew
            self._actor, self.reachable = None, False
            raise AggregatorUnreachable from None
        self.reachable = True
        return result
