"""Has the workers read a request's LoRA adapter on a side thread, before the request is scheduled.

A step then only copies the adapter from host memory into its slot, which cannot fail.
"""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from replica.errors import RequestError, WorkerError
from replica.executor.channel import EngineEnd, WorkerEnd
from replica.logger import logger
from replica.model_config.spec import ModelSpec

_HOST_BYTES = 2 << 30


def cache_capacity(spec: ModelSpec) -> int:
    """Adapters in host memory: at least one for each slot, and one more that waits for it."""
    return max(2 * spec.settings.max_loras, _HOST_BYTES // max(1, spec.max_adapter_bytes))


class AdapterCache:
    """Tracks the adapters in the workers' host memory, and evicts the least recently used."""

    def __init__(self, ranks: list[EngineEnd]) -> None:
        self.capacity = 1
        self.num_loads = 0  # in the steps sent so far, which an eviction must not overtake
        self._ranks = ranks
        # Each gives its error, or None. The least recently used is first.
        self._reads: dict[str, asyncio.Task[Exception | None]] = {}
        self._users = Counter[str]()
        self._queue, self._channels = asyncio.Lock(), asyncio.Lock()
        self._draining: str | None = None  # its new requests queue, since another needs its room
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def staged(self, digest: str) -> AsyncIterator[None]:
        """Wait until every rank has read an adapter, and keep it until the block ends."""
        if digest not in self._reads or digest == self._draining:
            async with self._queue:
                if digest not in self._reads:
                    await self._make_room()
                    self._reads[digest] = asyncio.create_task(self._read(digest))
        self._reads[digest] = read = self._reads.pop(digest)
        self._users[digest] += 1
        try:
            if error := await asyncio.shield(read):
                raise type(error)(*error.args)
            yield
        finally:
            self._users -= Counter([digest])
            self._changed.set()

    async def _make_room(self) -> None:
        try:
            while len(self._reads) >= self.capacity:
                unused = (
                    d for d, read in self._reads.items() if read.done() and not self._users[d]
                )
                if digest := next(unused, None):
                    del self._reads[digest]
                else:
                    self._draining = self._draining or min(self._reads, key=self._users.__getitem__)
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            self._draining = None

    async def _read(self, digest: str) -> Exception | None:
        """A failure is not remembered, so a file that is put back works again."""
        error: Exception | None = None
        try:
            async with self._channels:
                message = json.dumps([digest, [*self._reads], self.num_loads]).encode()
                for rank in self._ranks:
                    rank.write(message)
                if refusal := max([await rank.read() for rank in self._ranks]):
                    error = RequestError(refusal.decode(), "model")
        except WorkerError as ended:
            error = ended
        if error:
            del self._reads[digest]
        self._changed.set()
        return error


def serve(engine: WorkerEnd, stage: Callable[[str, Collection[str], int], None]) -> None:
    """The worker's side of AdapterCache, on a thread of its own. It answers with any refusal."""
    while True:
        request, refusal = json.loads(engine.read()), ""
        try:
            stage(*request)
        except RequestError as error:
            refusal = error.message
        except Exception as error:  # such as too little memory. Other adapters may still load.
            logger.exception("An adapter could not be read.")
            refusal = f"The adapter cannot be loaded: the worker met a {type(error).__name__}."
        engine.write(refusal.encode())
