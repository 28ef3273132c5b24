"""Gathers what a verdict needs, for a request that has run or for one that might."""

import asyncio
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

from replica.protocol.requests import GenerationRequest
from replica.settings import Settings
from serve_app.observability.aggregator_client import AggregatorClient, Unreachable
from serve_app.observability.meters import Meters
from serve_app.observability.misses.history import Recall, trace_of
from serve_app.observability.misses.origins import Origin
from serve_app.observability.misses.reasons import Case, MissReason, judge

_T = TypeVar("_T")
_PATIENCE_S = 1.0  # for the ledger. Without it, `evicted` and `diverged` cannot be told.


class MissClassifier:
    def __init__(self, settings: Settings, ledger: AggregatorClient, meters: Meters) -> None:
        self._size, self._caching = settings.block_size, settings.enable_prefix_caching
        self._ledger, self._meters = ledger, meters
        self._threads = ThreadPoolExecutor(2)  # or an answer's end could wait for prompts
        self._tasks = set[asyncio.Task[Any]]()

    def begin(
        self,
        request: GenerationRequest,
        origin: Origin,
        cached: int,
        elsewhere: int,
        arrived_at: float,
    ) -> "asyncio.Task[MissReason]":
        """Judge a request whose prompt has been computed, and remember that prompt."""

        async def counted() -> MissReason:
            case = Case(request.prompt, origin, self._size, cached, elsewhere)
            verdict = await self._judge(request, case, "remember", time.monotonic() - arrived_at)
            self._meters.reasons.labels(verdict["reason"]).inc()
            return verdict

        return self._spawn(counted())

    async def foresee(
        self, request: GenerationRequest, origin: Origin, cached: int, elsewhere: int
    ) -> MissReason:
        """This leaves no trace."""
        case = Case(request.prompt, origin, self._size, cached, elsewhere)
        return await self._judge(request, case, "recall", 0.0)

    async def _judge(
        self, request: GenerationRequest, case: Case, method: str, age_s: float
    ) -> MissReason:
        if not self._caching:
            return {"reason": "disabled"}
        asking = self._spawn(self._ask(method, trace_of(request, self._size, case.cached), age_s))
        if request.sampling.prompt_logprobs is not None:
            return {"reason": "disabled"}
        if case.is_whole_hit:
            return {"reason": "hit"}
        return await asyncio.wrap_future(self._threads.submit(judge, case, await asking))

    async def _ask(self, method: str, *arguments: Any) -> Recall:
        if self._ledger.reachable:
            with suppress(Unreachable):
                recall: Recall = await self._ledger.call(method, *arguments, timeout_s=_PATIENCE_S)
                return recall
        return Recall()

    def _spawn(self, work: Coroutine[Any, Any, _T]) -> "asyncio.Task[_T]":
        """It outlives its request."""
        self._tasks.add(task := asyncio.create_task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)
        return task
