"""A gateway's view of the generated turns: its own, and through the aggregator the others'."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from serve_app.http.errors import log_unexpected
from serve_app.observability.aggregator_client import AggregatorClient, AggregatorUnreachable
from serve_app.replay.store import Turns, TurnStore

_TIMEOUT_S = 1.0


class TurnMemory:
    """A turn that cannot be found costs only time: the template's spelling is used."""

    def __init__(self) -> None:
        self._store, self._lock = TurnStore(), threading.Lock()
        self._aggregator: AggregatorClient | None = None

    def share(self, aggregator: AggregatorClient) -> None:
        """Call it on the gateway's event loop."""
        self._aggregator, self._loop = aggregator, asyncio.get_running_loop()

    def find(self, keys: Sequence[bytes]) -> Turns:
        """For the threads that render, as it may wait for the aggregator."""
        with self._lock:
            found = self._store.get(keys)
        missing = [key for key in keys if key not in found]
        if not (missing and self._aggregator):
            return found
        asked = asyncio.run_coroutine_threadsafe(self._call("find_turns", missing), self._loop)
        with suppress(TimeoutError):
            if (theirs := asked.result(2 * _TIMEOUT_S)) is not None:
                with self._lock:
                    self._store.put(dict.fromkeys(missing) | theirs)
                return {**found, **theirs}
        return found

    async def add(self, turns: Turns, in_use: Sequence[bytes]) -> None:
        """Once this returns, any gateway finds them. The turns `in_use` are kept for longer."""
        with self._lock:
            self._store.put(turns)
        await self._call("add_turns", turns, in_use)

    async def _call(self, method: str, *arguments: Any) -> Any:
        if self._aggregator and self._aggregator.reachable:
            try:
                return await self._aggregator.call(method, *arguments, timeout_s=_TIMEOUT_S)
            except AggregatorUnreachable:
                pass
            except Exception as error:
                log_unexpected(error)
        return None
