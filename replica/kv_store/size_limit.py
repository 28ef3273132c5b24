"""Keeps a shared store within `kv_store_gb`, with no coordinator.

Each trim leaves room for one allowance for each replica, and a replica trims again before it writes
more than its own. So whoever trimmed last, all that has been written since fits.
"""

import asyncio
import time
from collections.abc import Callable

from replica.kv_store.inventory import trim
from replica.kv_store.known_runs import KnownRuns
from replica.kv_store.runs import Run, run_length
from replica.kv_store.store import KVStore
from replica.kv_store.threads import Threads
from replica.settings import Settings

_HEADROOM = 0.1  # of the limit, for all replicas' allowances
_SERVERS = 2  # that may share a store: two models, or the old and the new in an upgrade
_MIN_PERIOD_S = 60.0  # between listings, which also show what other replicas have written
_LISTING_SHARE = 0.01  # of the time, that may go on them


class SizeLimit:
    def __init__(
        self,
        store: KVStore,
        settings: Settings,
        threads: Threads,
        on_listing: Callable[[KnownRuns, int], None],
    ) -> None:
        self._store, self._threads, self._on_listing = store, threads, on_listing
        limit = int(settings.kv_store_gb * 1e9)
        replicas = _SERVERS * settings.effective_max_replicas
        largest = store.namespace.object_bytes(run_length(store.namespace.block_bytes))
        self._allowance = max(int(_HEADROOM * limit / replicas), largest)
        # A store of only a few objects is left half full, and may then pass its limit.
        self._trimmed_size = max(limit // 2, limit - replicas * self._allowance)
        self._left = 0  # of the allowance
        self._writing = 0  # bytes
        self._lock = asyncio.Lock()
        self.period_s = _MIN_PERIOD_S

    async def reserve(self, size: int) -> None:
        """Make room for a write. Call `release` when that has ended."""
        async with self._lock:
            if self._left < size:
                await self._trim()
            self._left -= size
            self._writing += size

    def release(self, size: int) -> None:
        self._writing -= size

    async def trim(self) -> list[Run]:
        """Return this model's runs that are left. The most recently used is first."""
        async with self._lock:
            return await self._trim()

    async def _trim(self) -> list[Run]:
        def work() -> tuple[list[Run], KnownRuns, int]:
            inventory = trim(self._store.backend, self._trimmed_size)
            runs = inventory.runs(self._store.namespace.name)
            return [*runs], KnownRuns(runs.items()), inventory.size

        while self._writing:  # the listing could miss them
            await asyncio.sleep(0.005)
        began = time.monotonic()
        runs, known, size = await self._threads.run(work)
        self.period_s = max(_MIN_PERIOD_S, (time.monotonic() - began) / _LISTING_SHARE)
        self._left = self._allowance
        self._on_listing(known, size)
        return runs
