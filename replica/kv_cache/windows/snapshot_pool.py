"""The block pool of a hybrid model, in which a block may have a snapshot of the recurrent state.

A sequence can resume after a block only if it has one. So a snapshot is stored, offloaded and
copied as a window of one block would be, with a group for each block that the state takes.

A snapshot saves the prefill since the one before it, which may be far less than its size in KV
would save, or far more. So it competes with the blocks by the expected work that a byte saves.
"""

import math
from collections.abc import Callable, Sequence
from heapq import nsmallest

from replica.kv_cache.blocks import Block, WindowBlocks
from replica.kv_cache.eviction import LeastRecentlyUsed
from replica.kv_cache.retention import MAX_RETAINED_SHARE
from replica.kv_cache.summary import CacheSummary
from replica.kv_cache.windows.hashes import WindowShape
from replica.kv_cache.windows.pool import WindowPool
from replica.protocol.block_hashes import BlockHash, summary_key
from replica.protocol.costs import prefill_work

# Spare snapshots may bring all of them up to the first share of the device, and may always have
# the second.
_MAX_SHARE, _MIN_SPARE_SHARE = 0.15, 0.02
_SPARE_ODDS = 1 / 32  # that a prompt which hits its block resumes from a spare snapshot
_RANKED_SHARE = 1 / 16  # of the snapshots, that one ranking picks to be evicted next


class SnapshotPool(WindowPool):
    lists_snapshots = True

    def __init__(
        self,
        total: int,
        eviction: LeastRecentlyUsed,
        host: int,
        block_size: int,
        clock: Callable[[], float],
        state_blocks: int,
        crossover: float,
    ) -> None:
        super().__init__(total, eviction, host, block_size, clock, WindowShape(state_blocks, 1))
        self.pinned_ends: set[BlockHash] = set()
        self._block_size, self._crossover = block_size, crossover
        self._cheapest: list[WindowBlocks] = []  # at the last ranking, with the cheapest last
        self._leaves_first = 0  # blocks to evict before snapshots are compared with them again
        self._num_retained = 0  # snapshots, at the last ranking

    @property
    def num_device_states(self) -> int:
        """Of running sequences, and snapshots but for those that running sequences hold."""
        return len(self._kept) + len(self._spare) + len(self._uncached)

    def resumable(self, hashes: Sequence[BlockHash], matched: int | None = None) -> int:
        end = self.match(hashes) if matched is None else matched
        block = self._last_with_snapshot(self.tree[hashes[end - 1]] if end else None)
        return block.depth if block else 0

    def cache_snapshot(self, snapshot: WindowBlocks, owner: Block) -> bool:
        """Attach and release a snapshot that has been written. False if `owner` had one."""
        if is_new := not self._is_whole(owner.window):
            self.cache_window(snapshot, owner)
        self.release(snapshot, keep=True)
        return is_new

    def make_spare(self, window: WindowBlocks) -> None:
        if not (window.owner and window.owner.hash in self.pinned_ends):
            super().make_spare(window)

    def limit_spare(self) -> None:
        states = self.total / self.shape.groups
        others = self.num_device_states - len(self._spare)
        while len(self._spare) > max(_MAX_SHARE * states - others, _MIN_SPARE_SHARE * states):
            self._evict_snapshot(min(self._spare, key=self._value))

    def summaries(self) -> tuple[CacheSummary, CacheSummary]:
        """They list the blocks that have a snapshot, whatever their depth, and no others."""
        device, host = CacheSummary(), CacheSummary()
        for snapshot in self._by_key.values():
            if snapshot.owner and self._is_whole(snapshot):
                summary = device if snapshot.ids[0] < self.total else host
                summary.add([summary_key(snapshot.owner.hash or b"")])
        device.add(self.summary)  # those that accepted requests will take
        return device, host

    def _summary_keys(self, block: Block) -> tuple[int, ...]:
        return ()

    def _evict_window(self) -> bool:
        if self._leaves.ranks and self._leaves_first:
            self._leaves_first -= 1
            return False
        if not (snapshot := self._next_cheapest()):
            return False
        if self._leaves.ranks and self._value(snapshot)[:2] >= self._leaf_value():
            self._leaves_first = self.shape.groups - 1
            return False
        self._evict_snapshot(snapshot)
        return True

    def _evict_snapshot(self, snapshot: WindowBlocks) -> None:
        """And the blocks before it that no other snapshot follows, which nothing could reuse."""
        block = snapshot.owner
        self.forget(snapshot)
        while block and not (block.window or block.ref_count or block.num_children):
            if block.retained_s or block.hash in self.pinned:
                break
            self._drop(block)
            block = block.parent

    def _next_cheapest(self) -> WindowBlocks | None:
        while self._cheapest:
            if (snapshot := self._cheapest.pop()) in self._kept or snapshot in self._spare:
                return snapshot
        self._num_retained = sum(bool(s.owner and s.owner.retained_s) for s in self._kept)
        idle = [*self._spare, *self._kept]
        self._cheapest = nsmallest(math.ceil(_RANKED_SHARE * len(idle)), idle, self._value)[::-1]
        return self._cheapest.pop() if idle else None

    def _value(self, snapshot: WindowBlocks) -> tuple[int, float, float]:
        """The protection of an idle snapshot, the work that each of its blocks should save in a
        unit of time, and the work that each saves at a hit."""
        owner, is_spare = snapshot.owner, snapshot in self._spare
        assert owner
        before = snapshot.previous = self._last_with_snapshot(snapshot.previous)
        saved = self._work(before.depth if before else 0, owner.depth) / self.shape.groups
        saved *= _SPARE_ODDS if is_spare else 1
        rate = math.inf if owner.ref_count else self.eviction.hit_rate(owner)
        is_pinned = owner.hash in self.pinned_ends
        return 0 if is_spare else self._protection(owner, is_pinned), rate * saved, saved

    def _leaf_value(self) -> tuple[int, float]:
        """As `_value`, for the block that evicting a leaf would lose."""
        if self._host_free:
            return 0, 0.0
        leaves = self._host_leaves if self._host_leaves.ranks else self._leaves
        leaf = leaves.lowest(self._retained_blocks_fit())
        rate = self.eviction.hit_rate(leaf)
        protection = self._protection(leaf, leaf.hash in self.pinned)
        return protection, rate * self._work(0, leaf.depth) / leaf.depth

    def _protection(self, block: Block, is_pinned: bool) -> int:
        return 2 if is_pinned else int(bool(block.retained_s) and self._retained_blocks_fit())

    def _retained_blocks_fit(self) -> bool:
        """With their snapshots."""
        retained = self.retention.num_blocks + self._num_retained * self.shape.groups
        return retained <= MAX_RETAINED_SHARE * (self.total + self.host_total - len(self.pinned))

    def _work(self, start: int, end: int) -> float:
        return prefill_work(start * self._block_size, end * self._block_size, self._crossover)

    def _last_with_snapshot(self, block: Block | None) -> Block | None:
        """This block or its nearest ancestor."""
        while block and not (block.window and len(block.window.ids) == self.shape.groups):
            block = block.parent
        return block
