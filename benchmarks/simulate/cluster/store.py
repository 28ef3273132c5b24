"""A simulated KV store, and the reads and writes that a replica's real StorePlanner asks of it."""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.traces import BLOCK
from replica.engine.core import Engine
from replica.kv_cache.store_planner import StoreRead, StoreWrite
from replica.kv_cache.windows.hashes import Chain
from replica.protocol.block_hashes import BlockHash, CachedPrefix
from replica.settings import Settings


class Store:
    """Each object is one block. When it is full, the least recently used leaf is deleted."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._parents: OrderedDict[BlockHash, BlockHash] = OrderedDict()  # the next to go first

    def __contains__(self, block: BlockHash) -> bool:
        return block in self._parents

    def put(self, block: BlockHash, parent: BlockHash) -> None:
        self._parents[block] = parent
        while block in self._parents:  # so that each block outlasts its children
            self._parents.move_to_end(block)
            block = self._parents[block]
        if len(self._parents) > self._max_blocks:
            self._parents.popitem(last=False)


class StoreLink:
    """One replica's link to the store. Its reads go one at a time, and so do its writes."""

    def __init__(
        self,
        store: Store,
        engine: Engine,
        settings: Settings,
        hardware: Hardware,
        events: Events,
        on_change: Callable[[], None],
    ) -> None:
        assert engine.store_planner
        self._store, self._events, self._on_change = store, events, on_change
        self._planner, self._connector = engine.store_planner, engine.kv_connector
        block_bytes = BLOCK * hardware.token_bytes
        self._block_s = block_bytes / hardware.store_bytes_per_s
        self._delay_s, self._free_at, self._is_writing = hardware.store_delay_s, 0.0, False
        blocks_per_s = settings.kv_store_write_mb_s * 1e6 / block_bytes
        self._planner.assume_speeds(self._block_s / BLOCK, self._delay_s, blocks_per_s)
        self._planner.run_length, self._planner.on_queued = 1, self._start_writing

    def start_read(self, read: StoreRead) -> None:
        self._events.after(self._delay_s, partial(self._look_up, read))

    def _look_up(self, read: StoreRead) -> None:
        end, now = read.start, self._events.now
        while end < len(read.hashes) and read.hashes[end] in self._store:
            end += 1
        shape = self._connector.pool.shape
        while end > read.start and Chain(shape, read.hashes, end)[-1] not in self._store:
            end -= 1
        if not self._planner.on_lookup(read, end, self._delay_s):
            return self._finish_read(read, read.start, now)
        blocks = shape.blocks_between(read.start, end)
        self._free_at = max(now, self._free_at) + blocks * self._block_s
        self._events.after(self._free_at - now, partial(self._finish_read, read, end, now))

    def _finish_read(self, read: StoreRead, end: int, began: float) -> None:
        chain = self._connector.pool.shape.chain(read.hashes[:end])
        prefix = CachedPrefix(chain, 0)
        data = bytes(len(chain) - read.start if end > read.start else 0)
        blocks = self._connector.write(prefix, read.start, data) - read.start
        self._planner.finish_read(read, max(0, blocks), self._events.now - began)
        self._on_change()

    def _start_writing(self) -> None:
        if not self._is_writing:
            self._is_writing = True
            self._events.after(0, self._write_next)

    def _write_next(self) -> None:
        if write := self._planner.next_write():
            is_new = bool(write.hashes) and write.run.last not in self._store
            self._events.after(is_new * self._block_s, partial(self._finish_write, write, is_new))
        elif (wait_s := self._planner.write_wait_s()) < math.inf:
            self._events.after(max(wait_s, 1e-3), self._write_next)
        else:
            self._is_writing = False

    def _finish_write(self, write: StoreWrite, is_new: bool) -> None:
        self._store.put(write.run.last, write.run.parent)
        self._planner.finish_write(write, stored=True, written_bytes=is_new)
        self._write_next()
