"""The block pool of a hybrid model, in which a block may have a snapshot of the recurrent state.

A sequence can resume after a block only if it has one. So a snapshot is stored, offloaded and
copied as a window of one block would be, with a group for each block that the state takes.

A snapshot saves the prefill since the one before it, which may be far less than its size in KV
would save, or far more. So it competes with the blocks by the expected work that a byte saves.
"""

import math
from collections.abc import Callable, Container, Sequence

from replica.kv_cache.blocks import Block, WindowBlocks
from replica.kv_cache.eviction import LeastRecentlyUsed
from replica.kv_cache.summary import CacheSummary
from replica.kv_cache.windows.hashes import WindowShape
from replica.kv_cache.windows.pool import WindowPool
from replica.kv_cache.windows.snapshot_ranking import Protection, Ranking, Value
from replica.protocol.block_hashes import BlockHash, summary_key
from replica.protocol.costs import prefill_work

_SPARE_SHARE = 0.02  # of the device
# That a prompt which hits a snapshot's block resumes there, once its conversation has gone on.
_PASSED_ODDS, _SPARE_ODDS = 1 / 8, 1 / 64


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
        self.pinned_ends: dict[BlockHash, int] = {}  # each with its depth
        self.wanted: Container[object] = ()  # where accepted requests want snapshots
        self._block_size, self._crossover = block_size, crossover
        self._device = Ranking(self._idle_on_device, self._is_queued, self._value, state_blocks)
        self._host = Ranking(self._idle_on_host, self._is_on_host, self._value, state_blocks)
        self._num_retained = 0  # snapshots, at the device's last ranking
        # Waiting requests ask at every step, and the way to a snapshot may be long.
        self._resumable: dict[BlockHash, int] = {}

    @property
    def num_device_states(self) -> int:
        """Of running sequences, and snapshots but for those that running sequences hold."""
        return len(self._kept) + len(self._spare) + len(self._uncached)

    def resumable(self, hashes: Sequence[BlockHash], matched: int | None = None) -> int:
        if not (end := self.match(hashes) if matched is None else matched):
            return 0
        if (last := hashes[end - 1]) not in self._resumable:
            block = self._last_with_snapshot(self.tree[last])
            self._resumable[last] = block.depth if block else 0
        return self._resumable[last]

    def allocate_snapshot(self, may_evict: Protection, reserve: int) -> WindowBlocks | None:
        """None if that and `reserve` more blocks would evict anything with more protection."""
        while len(self._free) < self.shape.groups + reserve:
            if not (self.cached and self._evict_up_to(may_evict)):
                return None
        return self.allocate_window()

    def cache_snapshot(self, snapshot: WindowBlocks, owner: Block) -> bool:
        """Attach a snapshot that has been written, and return True. Or free it, if there is one."""
        if self._is_whole(owner.window):
            self.release(snapshot, keep=False)
            return False
        self.cache_window(snapshot, owner)
        return True

    def cache_window(self, window: WindowBlocks, owner: Block) -> WindowBlocks:
        self._resumable.clear()
        window.previous = owner.parent
        return super().cache_window(window, owner)

    def add_window_blocks(self, hashes: Sequence[BlockHash], prefix: Sequence[Block]) -> list[int]:
        self._resumable.clear()
        return super().add_window_blocks(hashes, prefix)

    def forget(self, window: WindowBlocks) -> None:
        self._resumable.clear()
        super().forget(window)

    def make_spare(self, window: WindowBlocks) -> None:
        if not (window.owner and window.owner.hash in self.pinned_ends):
            super().make_spare(window)

    def limit_spare(self) -> None:
        while len(self._spare) > max(1, _SPARE_SHARE * self.total / self.shape.groups):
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

    # Eviction

    def evict(self) -> None:
        self._evict_up_to(Protection.PINNED)

    def _evict_up_to(self, most: Protection) -> bool:
        leaf = None
        if self._leaves.ranks:  # which moves to the host, where another may be lost for it
            leaf = Value(Protection.NONE, 0.0) if self._host_free else self._lowest_leaf_value()
        snapshot, protection = self._device.choose(leaf)
        if protection > most:
            return False
        if snapshot:
            self._evict_snapshot(snapshot)
        else:
            self._evict_leaf()
        return True

    def _evict_from_host(self, spare_retained: bool) -> None:
        if snapshot := self._host.choose(self._lowest_leaf_value())[0]:
            self._evict_snapshot(snapshot)
        else:
            super()._evict_from_host(spare_retained)

    def _evict_snapshot(self, snapshot: WindowBlocks) -> None:
        """And its tier's blocks before it that no other follows, which nothing could reuse."""
        block, on_host = snapshot.owner, self._is_on_host(snapshot)
        self.forget(snapshot)
        while block and not (block.window or block.ref_count or block.num_children):
            if block.retained_s or block.hash in self.pinned or on_host != (block.id >= self.total):
                break
            self._drop(block)
            block = block.parent

    def _idle_on_device(self) -> list[WindowBlocks]:
        owners = (snapshot.owner for snapshot in self._by_key.values())
        self._num_retained = sum(bool(owner and owner.retained_s) for owner in owners)
        return [*self._spare, *self._kept]

    def _idle_on_host(self) -> list[WindowBlocks]:
        return [*filter(self._is_on_host, self._by_key.values())]

    def _is_queued(self, snapshot: WindowBlocks) -> bool:
        return snapshot in self._kept or snapshot in self._spare

    def _is_on_host(self, snapshot: WindowBlocks) -> bool:
        """Cached there, and not about to be restored."""
        is_idle = snapshot.owner and snapshot.owner.window is snapshot and not snapshot.ref_count
        return bool(is_idle) and max(snapshot.ids[:1], default=0) >= self.total

    def _value(self, snapshot: WindowBlocks) -> Value:
        owner, is_spare = snapshot.owner, snapshot in self._spare
        assert owner
        before = snapshot.previous = self._last_with_snapshot(snapshot.previous)
        work = self._work(before.depth if before else 0, owner.depth) / self.shape.groups
        work *= _SPARE_ODDS if is_spare else _PASSED_ODDS if snapshot.is_passed else 1
        rate = math.inf if owner.ref_count else self.eviction.hit_rate(owner)
        protection = Protection.NONE if is_spare else self._protection(owner, self.pinned_ends)
        return Value(max(protection, Protection(owner.hash in self.wanted)), rate * work, work)

    def _lowest_leaf_value(self) -> Value:
        """Of the last tier that has any."""
        leaves = self._host_leaves if self._host_leaves.ranks else self._leaves
        leaf = leaves.lowest(self._retained_blocks_fit())
        work_rate = self.eviction.hit_rate(leaf) * self._work(0, leaf.depth) / leaf.depth
        return Value(self._protection(leaf, self.pinned), work_rate)

    def _protection(self, block: Block, pinned: Container[object]) -> Protection:
        if block.hash in pinned:
            return Protection.PINNED
        if self.shares and not self.shares.is_largest(block.account):
            return Protection.WITHIN_SHARE
        is_retained = block.retained_s and self._retained_blocks_fit()
        return Protection.RETAINED if is_retained else Protection.NONE

    def _num_retained_blocks(self) -> int:
        """With their snapshots'."""
        return self.retention.num_blocks + self._num_retained * self.shape.groups

    def _work(self, start: int, end: int) -> float:
        return prefill_work(start * self._block_size, end * self._block_size, self._crossover)

    def _last_with_snapshot(self, block: Block | None) -> Block | None:
        """This block or its nearest ancestor."""
        while block and not (block.window and self._is_whole(block.window)):
            block = block.parent
        return block
