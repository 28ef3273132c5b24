"""Has workers compile a grammar beside their steps, before its request is let into the engine."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from replica.executor.channel import EngineEnd, WorkerEnd

_COMPILE, _EVICT = b"+", b"-"
_MAX_UNUSED = 64


class GrammarCache:
    def __init__(self, ranks: list[EngineEnd]) -> None:
        self._ranks, self._lock = ranks, asyncio.Lock()
        self._compiled: dict[str, asyncio.Task[None]] = {}  # the last used come last
        self._users = Counter[str]()

    @asynccontextmanager
    async def compiled(self, grammar: str) -> AsyncIterator[None]:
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
    """A worker's side, on a thread of its own."""
    while True:
        message = engine.read()
        if message.startswith(_COMPILE):
            precompile(message[1:].decode())
            engine.write(_COMPILE)
        else:
            evict(message[1:].decode())
