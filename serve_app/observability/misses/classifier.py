"""Finds the reason for a request's cache miss, from the fleet's history of prompts.

The work is done in the background and on threads. If it fails or is late, the answer gets the
reason that the hit counts alone give.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from replica.protocol.requests import GenerationRequest
from replica.settings import Settings
from serve_app.http.errors import log_unexpected
from serve_app.observability.aggregator_client import AggregatorClient, AggregatorUnreachable
from serve_app.observability.meters import Meters
from serve_app.observability.misses.history import (
    HistoryMatch,
    PromptDigest,
    digest_answer,
    digest_prompt,
)
from serve_app.observability.misses.origins import Origin
from serve_app.observability.misses.reasons import (
    CacheLookup,
    MissReason,
    classify_miss,
    locate_divergence,
)

_T = TypeVar("_T")
_ANSWER_WAIT_S = 0.25  # from an answer's first token, so a longer answer never waits
_EXPLAIN_WAIT_S = 2.0
_HISTORY_TIMEOUT_S = 1.0  # without the history, `evicted` and `diverged` cannot be told
_MAX_AT_ONCE = 32  # so that a request's many prompts do not crowd the event loop
_GIVE_UP_S = 5.0  # which bounds the prompts that wait for a turn


class Classification:
    """A prompt's reason, which is refined until it is final."""

    def __init__(self, reason: MissReason, wait_s: float) -> None:
        self.reason, self.final = reason, asyncio.Event()
        self.recorded = asyncio.Event()  # the history has the prompt, or never will
        self._deadline = asyncio.get_running_loop().time() + wait_s

    async def result(self) -> MissReason:
        """The final reason, or at the deadline the best so far."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._deadline):
                await self.final.wait()
        return self.reason


class MissClassifier:
    """Its `cached` is the tokens that a prompt reused, `elsewhere` the most that any other replica
    had, `stored` what the KV store had, and `no_snapshot` as in CacheLookup.
    """

    def __init__(self, settings: Settings, aggregator: AggregatorClient, meters: Meters) -> None:
        self._block_size, self._caching = settings.block_size, settings.enable_prefix_caching
        self._aggregator, self._meters = aggregator, meters
        self._threads = ThreadPoolExecutor(2)  # its own, so that no prompt waits for them
        self._turns = asyncio.Semaphore(_MAX_AT_ONCE)
        self._tasks = set[asyncio.Task[None]]()

    def record(
        self,
        request: GenerationRequest,
        origin: Origin,
        cached: int,
        elsewhere: int,
        stored: int,
        arrived_at: float,
        no_snapshot: int = 0,
    ) -> Classification:
        """Classify a prompt that has been computed, count it, and add it to the history."""
        hits = cached, elsewhere, stored, no_snapshot
        lookup = CacheLookup(request.prompt, origin, self._block_size, *hits)
        return self._start(request, lookup, arrived_at, record=True)

    def record_answer(
        self, request: GenerationRequest, answer: list[int], prompt: Classification
    ) -> None:
        """Add a chat's answer to the history, so that a next turn that loses it is no hit."""
        ended_at, computed = time.monotonic(), answer[:-1]
        blocks = (len(request.prompt) + len(computed)) // self._block_size

        async def remember() -> None:
            digest = await self._in_thread(
                partial(digest_answer, request, computed, self._block_size)
            )
            await self._ask_history("remember_answer", digest, ended_at)

        async def run() -> None:
            await prompt.recorded.wait()
            await self._bounded(remember)

        if self._caching and blocks > len(request.hashes):
            self._in_background(run())

    async def predict(
        self,
        request: GenerationRequest,
        origin: Origin,
        cached: int,
        elsewhere: int,
        stored: int = 0,
        no_snapshot: int = 0,
    ) -> MissReason:
        """Classify a prompt that has not been sent. It changes nothing."""
        hits = cached, elsewhere, stored, no_snapshot
        lookup = CacheLookup(request.prompt, origin, self._block_size, *hits)
        return await self._start(request, lookup, time.monotonic(), record=False).result()

    def _start(
        self, request: GenerationRequest, lookup: CacheLookup, arrived_at: float, record: bool
    ) -> Classification:
        disabled = not self._caching or request.sampling.prompt_logprobs is not None
        reason: MissReason = {"reason": "disabled"}
        if not disabled:
            reason = classify_miss(lookup, HistoryMatch())
        classification = Classification(reason, _ANSWER_WAIT_S if record else _EXPLAIN_WAIT_S)

        def finish() -> None:
            if not classification.final.is_set():
                classification.final.set()
                if record:
                    self._meters.reasons.labels(classification.reason["reason"]).inc()

        async def refine() -> None:
            digest = await self._in_thread(
                partial(digest_prompt, request, lookup.origin, self._block_size, lookup.cached)
            )
            match = await self._ask_history("remember" if record else "recall", digest, arrived_at)
            if classification.final.is_set():
                return
            classification.reason = await self._in_thread(partial(classify_miss, lookup, match))
            if classification.reason["reason"] == "diverged":
                locate = partial(locate_divergence, lookup, match, classification.reason)
                classification.reason = await self._in_thread(locate)

        async def run() -> None:
            await self._bounded(refine)
            finish()
            classification.recorded.set()

        if disabled or lookup.is_full_hit:  # the history can add nothing, but must learn of it
            finish()
        if self._caching:
            self._in_background(run())
        return classification

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)

    async def _bounded(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            async with asyncio.timeout(_GIVE_UP_S), self._turns:
                await work()
        except TimeoutError:
            pass
        except Exception as error:
            log_unexpected(error)

    async def _ask_history(
        self, method: str, digest: PromptDigest, arrived_at: float
    ) -> HistoryMatch:
        if self._aggregator.reachable:
            with suppress(AggregatorUnreachable):
                match: HistoryMatch = await self._aggregator.call(
                    method, digest, time.monotonic() - arrived_at, timeout_s=_HISTORY_TIMEOUT_S
                )
                return match
        return HistoryMatch()

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self._threads.submit(work))
