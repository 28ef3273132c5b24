"""One model's runs in a store. Every call blocks, and may raise StoreError."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from replica.kv_store.backends import Backend
from replica.kv_store.object_format import Contents, DamagedObjectError, Namespace
from replica.kv_store.runs import Run, run_length, runs_holding, runs_of
from replica.protocol.block_hashes import BlockHash

_LOOKUPS_AT_ONCE = 32


class KVStore:
    def __init__(
        self, backend: Backend, namespace: Namespace, on_damage: Callable[[Run, str], None]
    ) -> None:
        """A damaged object is deleted, so that it can be written again. `on_damage` is told why."""
        self.backend, self.namespace, self._on_damage = backend, namespace, on_damage
        self._length = run_length(namespace.block_bytes)

    def has(self, runs: Sequence[Run]) -> list[bool]:
        sizes = self.backend.sizes([*map(self.namespace.path, runs)])
        found = []
        for run, size in zip(runs, sizes, strict=True):
            found.append(size == self.namespace.object_bytes(run.blocks))
            if size is not None and not found[-1]:
                self._discard(run, "size")
        return found

    def find_first(self, hashes: Sequence[BlockHash], block: int) -> Run | None:
        """The longest stored run of a prefix that holds this block."""
        candidates = runs_holding(hashes, block, self._length)
        stored = zip(candidates, self.has(candidates), strict=True)
        return next((run for run, found in stored if found), None)

    def find(self, hashes: Sequence[BlockHash], start: int) -> list[Run]:
        """The stored runs that hold a prefix's blocks from `start` on, up to the first gap."""
        wanted, runs = runs_of(hashes, start, self._length), list[Run]()
        while batch := wanted[len(runs) : len(runs) + _LOOKUPS_AT_ONCE]:
            found = len([*takewhile(bool, self.has(batch))])
            runs += batch[:found]
            if found < len(batch):
                partial = self.find_first(hashes, max(start, batch[found].start))
                return [*runs, partial] if partial else runs
        return runs

    def get(self, run: Run) -> Contents | None:
        """None if it is absent or damaged."""
        size = self.namespace.object_bytes(run.blocks)
        if (stored := self.backend.get(self.namespace.path(run), size + 1)) is None:
            return None
        try:
            return self.namespace.decode(run, stored)
        except DamagedObjectError as damage:
            self._discard(run, str(damage))
            return None

    def put(self, run: Run, hashes: Sequence[BlockHash], data: bytes) -> bool:
        """Return False if another replica has written it first."""
        return self.backend.put(self.namespace.path(run), self.namespace.encode(run, hashes, data))

    def mark_used(self, run: Run) -> None:
        self.backend.put(self.namespace.marker_path(run), memoryview(b""), overwrite=True)

    def _discard(self, run: Run, reason: str) -> None:
        try:  # first, or the write that mends it could still find it there
            self.backend.delete([self.namespace.path(run)])
        finally:
            self._on_damage(run, reason)
