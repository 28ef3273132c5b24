"""Has the workers compile a request's grammar on a side thread, before the request is scheduled."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from replica.executor.channel import EngineEnd, WorkerEnd

_COMPILE, _EVICT = b"+", b"-"
_MAX_UNUSED = 64


class GrammarCache:
    """Tracks the grammars that the workers hold, and evicts the least recently used."""

    def __init__(self, ranks: list[EngineEnd]) -> None:
        self._ranks, self._lock = ranks, asyncio.Lock()
        self._compiled: dict[str, asyncio.Task[None]] = {}  # least recently used first
        self._users = Counter[str]()

    @asynccontextmanager
    async def compiled(self, grammar: str) -> AsyncIterator[None]:
        """Wait until every rank has compiled a grammar, and keep it until the block ends."""
        task = self._compiled.pop(grammar, None) or asyncio.create_task(self._compile(grammar))
        self._compiled[grammar] = task
        self._users[grammar] += 1
        try:
            await asyncio.shield(task)
            yield
        finally:
            self._users -= Counter([grammar])
            unused = [g for g, task in self._compiled.items() if task.done() and not self._users[g]]
            for old in unused[:-_MAX_UNUSED]:
                del self._compiled[old]
                for rank in self._ranks:
                    rank.write(_EVICT + old.encode())

    async def _compile(self, grammar: str) -> None:
        async with self._lock:
            for rank in self._ranks:
                rank.write(_COMPILE + grammar.encode())
            for rank in self._ranks:
                await rank.read()


def serve(
    engine: WorkerEnd, precompile: Callable[[str], None], evict: Callable[[str], None]
) -> None:
    """The worker's side of GrammarCache. It runs on a thread of its own."""
    while True:
        message = engine.read()
        if message.startswith(_COMPILE):
            precompile(message[1:].decode())
            engine.write(_COMPILE)
        else:
            evict(message[1:].decode())
