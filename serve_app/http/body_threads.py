"""Parses and renders bodies off the event loop, and only for as long as their clients wait."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from replica.protocol.requests import NO_TENANT, TenantShare
from replica.structured_output.checker import SlowGrammarError, only_quick_grammars
from serve_app.api.bodies import read_json
from serve_app.http.limits import BODY_BYTES

_T = TypeVar("_T")

# Threads for the bodies of up to each size. The largest take much memory, and hold the GIL longest.
_THREADS = {8 << 10: 4, 128 << 10: 4, 2 << 20: 4, BODY_BYTES: 1}
_GRAMMAR_THREADS = 2
# The event loop gives the GIL up at every system call, and by default waits 5 ms to get it back.
_SWITCH_INTERVAL_S = 0.0005


class BodyThreads:
    """A pool for each class of size, so that a body never waits behind much larger ones."""

    def __init__(self) -> None:
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        self._pools = {size: ThreadPoolExecutor(threads) for size, threads in _THREADS.items()}
        self._slow_grammars = ThreadPoolExecutor(_GRAMMAR_THREADS)
        self._turns = WeakValueDictionary[tuple[str, int | None], asyncio.Semaphore]()

    async def run(
        self, work: Callable[[dict[str, Any]], _T], raw: bytes, tenant: TenantShare = NO_TENANT
    ) -> _T:
        """Call `work` on the body's JSON. Cancelling drops it, unless it has begun."""
        size = next(size for size in _THREADS if len(raw) <= size)

        def job() -> _T:
            return work(read_json(raw))

        try:
            async with self._turn(tenant, size, _THREADS[size]):
                quick = only_quick_grammars()(job)
                return await asyncio.wrap_future(self._pools[size].submit(quick))
        except SlowGrammarError:  # a small body can hold a schema that takes seconds to compile
            async with self._turn(tenant, None, _GRAMMAR_THREADS):
                return await asyncio.wrap_future(self._slow_grammars.submit(job))

    def _turn(
        self, tenant: TenantShare, pool: int | None, threads: int
    ) -> AbstractAsyncContextManager[None]:
        """A tenant leaves a thread to the others. Its further bodies wait outside the pool."""
        if not tenant.name:
            return nullcontext()
        return self._turns.setdefault((tenant.name, pool), asyncio.Semaphore(max(1, threads - 1)))


async def while_connected(receive: Receive, work: Coroutine[Any, Any, _T]) -> _T:
    """Await `work`, or cancel it when the client leaves. The request's body must have been read."""
    working = asyncio.create_task(work)
    disconnect = asyncio.ensure_future(receive())  # after the body, nothing else can come
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        disconnect.cancel()
    if not working.done():
        raise ClientDisconnect
    return working.result()
