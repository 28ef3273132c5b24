"""Finds the reason for a request's cache miss, from the fleet's history of prompts."""

import asyncio
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

from replica.protocol.requests import GenerationRequest
from replica.settings import Settings
from serve_app.http.errors import log_unexpected
from serve_app.observability.aggregator_client import AggregatorClient, AggregatorUnreachable
from serve_app.observability.meters import Meters
from serve_app.observability.misses.history import HistoryMatch, digest_prompt
from serve_app.observability.misses.origins import Origin
from serve_app.observability.misses.reasons import CacheLookup, MissReason, classify_miss

_T = TypeVar("_T")
_TIMEOUT_S = 1.0  # for the history. Without it, `evicted` and `diverged` cannot be told.


class MissClassifier:
    """`cached` is the tokens that the prompt's replica had, and `elsewhere` any other's most."""

    def __init__(self, settings: Settings, aggregator: AggregatorClient, meters: Meters) -> None:
        self._block_size, self._caching = settings.block_size, settings.enable_prefix_caching
        self._aggregator, self._meters = aggregator, meters
        self._threads = ThreadPoolExecutor(2)  # its own, or a reply could wait for tokenizing
        self._tasks = set[asyncio.Task[Any]]()

    def record(
        self,
        request: GenerationRequest,
        origin: Origin,
        cached: int,
        elsewhere: int,
        arrived_at: float,
    ) -> "asyncio.Task[MissReason]":
        """Classify a prompt that has been computed, count it, and add it to the history."""

        async def classify() -> MissReason:
            lookup = CacheLookup(request.prompt, origin, self._block_size, cached, elsewhere)
            try:
                reason = await self._classify(
                    request, lookup, "remember", time.monotonic() - arrived_at
                )
            except Exception as error:  # a diagnosis must not cost the user an answer
                log_unexpected(error)
                reason = {"reason": "hit" if cached else "new"}
            self._meters.reasons.labels(reason["reason"]).inc()
            return reason

        return self._in_background(classify())

    async def predict(
        self, request: GenerationRequest, origin: Origin, cached: int, elsewhere: int
    ) -> MissReason:
        """Classify a prompt that has not been sent. It changes nothing."""
        lookup = CacheLookup(request.prompt, origin, self._block_size, cached, elsewhere)
        return await self._classify(request, lookup, "recall", 0.0)

    async def _classify(
        self, request: GenerationRequest, lookup: CacheLookup, method: str, age_s: float
    ) -> MissReason:
        if not self._caching:
            return {"reason": "disabled"}
        digest = digest_prompt(request, self._block_size, lookup.cached)
        history = self._in_background(self._ask_history(method, digest, age_s))
        if request.sampling.prompt_logprobs is not None:
            return {"reason": "disabled"}
        if lookup.is_full_hit:
            return {"reason": "hit"}
        return await asyncio.wrap_future(self._threads.submit(classify_miss, lookup, await history))

    async def _ask_history(self, method: str, *arguments: Any) -> HistoryMatch:
        if self._aggregator.reachable:
            with suppress(AggregatorUnreachable):
                recall: HistoryMatch = await self._aggregator.call(
                    method, *arguments, timeout_s=_TIMEOUT_S
                )
                return recall
        return HistoryMatch()

    def _in_background(self, work: Coroutine[Any, Any, _T]) -> "asyncio.Task[_T]":
        """The task outlives its request."""
        self._tasks.add(task := asyncio.create_task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)
        return task
