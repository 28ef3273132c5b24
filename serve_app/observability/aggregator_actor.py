"""The AggregatorClient of a fleet, whose gateways share one actor."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray import serve
from ray.exceptions import RayError

from serve_app.observability.aggregator_client import AggregatorUnreachable

ACTOR_NAME = "aggregator"


class ActorAggregator:
    def __init__(self, model: str) -> None:
        self._model = model
        self._actor: Any = None
        self._thread = ThreadPoolExecutor(1)  # Ray's calls can block while the head is away
        self.reachable = True

    async def call(self, method: str, *arguments: Any, timeout_s: float = 5.0) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                sent = self._thread.submit(self._send, method, arguments)
                result = await (await asyncio.wrap_future(sent))
        except (RayError, TimeoutError, ValueError):  # the last while Serve is making it anew
            self._actor, self.reachable = None, False
            raise AggregatorUnreachable from None
        self.reachable = True
        return result

    def _send(self, method: str, arguments: tuple[Any, ...]) -> Any:
        if (actor := self._actor) is None:
            actor = self._actor = serve.get_deployment_actor(ACTOR_NAME)
        return actor.call.remote(self._model, method, arguments)
