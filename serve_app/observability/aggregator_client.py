"""A gateway's calls to the ledger."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray import serve
from ray.exceptions import RayError

from serve_app.http.errors import ApiError
from serve_app.observability import aggregator


class Unreachable(ApiError):
    def __init__(self) -> None:
        super().__init__(503, "The gateways' counters cannot be gathered just now.")


class AggregatorClient:
    def __init__(self) -> None:
        self._actor: Any = None
        self._finder = ThreadPoolExecutor(1)  # a lookup blocks for as long as the head is away
        self.reachable = True  # at the last call

    async def call(self, method: str, *arguments: Any, timeout_s: float = 5.0) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                if self._actor is None:
                    lookup = self._finder.submit(serve.get_deployment_actor, aggregator.NAME)
                    self._actor = await asyncio.wrap_future(lookup)
                result = await getattr(self._actor, method).remote(*arguments)
        except (RayError, TimeoutError, ValueError):  # the last while Serve is making it anew
            self._actor, self.reachable = None, False
            raise Unreachable from None
        self.reachable = True
        return result
