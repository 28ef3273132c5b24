"""The block pool of a model whose sliding-window layers have KV groups of their own.

The prefix tree holds the blocks of the layers that keep every token. Each may have window blocks.
A sequence can resume after a block only if the blocks in the window before that point all do.

Window blocks that no sequence uses are *kept* where a request is likely to resume, and are evicted
with their block. The others are *spare*: the latest of them may fill a share of the cache.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from replica.kv_cache.block_pool import BlockPool
from replica.kv_cache.blocks import Block, WindowBlocks
from replica.kv_cache.eviction import LeastRecentlyUsed
from replica.kv_cache.windows.hashes import WindowShape, group_of, owner_key
from replica.protocol.block_hashes import BlockHash

_SPARE_SHARE = 0.25


class WindowPool(BlockPool):
    def __init__(
        self,
        total: int,
        eviction: LeastRecentlyUsed,
        host: int,
        block_size: int,
        clock: Callable[[], float],
        shape: WindowShape,
    ) -> None:
        super().__init__(total, eviction, host, block_size, clock)
        self.shape = shape
        # The device's unreferenced window blocks, the oldest first.
        self._kept: dict[WindowBlocks, None] = {}
        self._spare: dict[WindowBlocks, None] = {}
        self._by_key: dict[bytes, WindowBlocks] = {}  # all that are cached
        self._uncached: set[WindowBlocks] = set()

    def resumable(self, hashes: Sequence[BlockHash], matched: int | None = None) -> int:
        end = super().resumable(hashes, matched)
        while True:
            # A gap rules out every end up to a window past it, so the earliest one is wanted.
            needed = self.shape.needed_at(end)
            gap = next((n for n in needed if not self._is_whole(self.tree[hashes[n]].window)), None)
            if gap is None:
                return end
            end = gap

    def allocate_window(self) -> WindowBlocks:
        self._evict_until_free(self.shape.groups)
        window = WindowBlocks([self._free.popleft() for _ in range(self.shape.groups)])
        self._uncached.add(window)
        return window

    def reference(self, window: WindowBlocks) -> None:
        """Its block must be referenced too before anything is allocated."""
        self._dequeue(window)
        window.ref_count += 1

    def restore(self, window: WindowBlocks) -> None:
        """Queue the load of referenced window blocks, if they are on the host."""
        if window.ids[0] >= self.total:
            sources, window.ids = window.ids, [self.allocate().id for _ in window.ids]
            for source, target in zip(sources, window.ids, strict=True):
                window.ready_after = self.transfers.move(source, target)
            self._host_free += sources

    def cache_window(self, window: WindowBlocks, owner: Block) -> WindowBlocks:
        """Attach computed window blocks. If another sequence uses equal ones, return those."""
        if (old := owner.window) and old.ref_count:
            old.ref_count += 1
            self.release(window, keep=False)
            return old
        if old:
            window.resumes, window.is_branch = old.resumes, old.is_branch
            self.forget(old)
        self._uncached.discard(window)
        window.owner, owner.window = owner, window
        owner.size += self.shape.groups
        owner.charge(self.shape.groups)
        self._by_key[owner_key(owner.hash or b"")] = window
        return window

    def release(self, window: WindowBlocks, keep: bool) -> None:
        window.ref_count -= 1
        if window.ref_count:
            return
        if window.owner is None:
            self._uncached.remove(window)
            self._free.extendleft(window.ids)
        elif max(window.ids, default=0) < self.total:
            (self._kept if keep or window.is_branch else self._spare)[window] = None
            self.cached += len(window.ids)

    def make_spare(self, window: WindowBlocks) -> None:
        """A sequence has gone past it, so a session is unlikely to resume there again."""
        if window.is_branch:
            return
        if window in self._kept:
            self._spare[window] = self._kept.pop(window)
        elif window.ids[0] >= self.total and not window.ref_count:
            self.forget(window)

    def evict(self) -> None:
        has_excess = len(self._spare) * self.shape.groups > _SPARE_SHARE * self.total
        if has_excess or not self._leaves.ranks or (self._spare and self._is_leaf_within_share()):
            self.forget(next(iter(self._spare or self._kept)))
        else:
            self._evict_leaf()

    def _is_leaf_within_share(self) -> bool:
        """As when the tenant that holds most has only running sequences."""
        if not self.shares:
            return False
        return not self.shares.is_largest(self._leaves.lowest(False).account)

    # Copies from and to other caches, by the hashes of `windows/hashes.py`.

    def match_chain(self, chain: Sequence[BlockHash], hint: int = 0) -> int:
        length = self.shape.prefix_length(chain)
        matched = self.match(chain[:length], min(hint, length))
        return matched if matched < length else length + len(self.ids_of(chain[length:]))

    def ids_of(self, hashes: Sequence[BlockHash]) -> list[int]:
        ids = (self.tree[h].id if h in self.tree else self._window_id(h) for h in hashes)
        return [*takewhile((0).__le__, ids)]

    def add_window_blocks(self, hashes: Sequence[BlockHash], prefix: Sequence[Block]) -> list[int]:
        """Give a referenced prefix these window blocks, which go on from those that it has.

        Return an id to write each one to, or -1 for one that is cached already.
        """
        owners = {owner_key(block.hash or b""): block for block in prefix[-self.shape.blocks :]}
        windows = []
        for block in owners.values():  # so that making room for some does not evict the others
            if block.window:
                self.reference(block.window)
            windows.append(block.window or self.cache_window(WindowBlocks([]), block))
        ids = []
        for window_hash in hashes:
            window = owners[owner_key(window_hash)].window
            assert window
            if is_new := self._window_id(window_hash) < 0:
                window.ids.append(self.allocate().id)
            ids.append(window.ids[-1] if is_new else -1)
        for window in windows:
            self.release(window, keep=True)
            if not window.ids:
                self.forget(window)
        return ids

    def check_windows(self, tables: Iterable[Iterable[WindowBlocks]]) -> None:
        ref_counts = Counter(window for table in tables for window in table)
        cached = {block.window for block in self.tree.values() if block.window}
        assert cached == set(self._by_key.values())
        assert self._uncached == ref_counts.keys() - cached
        assert all(window.ref_count == ref_counts[window] for window in (*cached, *ref_counts))
        assert all(self._is_whole(w) and w.ids[0] < self.total for w in ref_counts)
        assert all(w.owner.id < self.total for w in (*self._kept, *self._spare) if w.owner)
        idle = [w for w in cached if not w.ref_count and w.ids[0] < self.total]
        assert Counter(idle) == Counter([*self._kept, *self._spare])

    def _other_blocks(self) -> tuple[list[int], int]:
        ids = [n for window in (*self._by_key.values(), *self._uncached) for n in window.ids]
        return ids, sum(len(window.ids) for window in (*self._kept, *self._spare))

    def _is_whole(self, window: WindowBlocks | None) -> bool:
        return window is not None and len(window.ids) == self.shape.groups

    def _window_id(self, window_hash: BlockHash) -> int:
        """-1 if it is not cached."""
        window = self._by_key.get(owner_key(window_hash))
        if not (window and window.owner):
            return -1
        group = group_of(window_hash, window.owner.hash or b"")
        return window.ids[group] if 0 <= group < len(window.ids) else -1

    def _on_offload(self, block: Block) -> None:
        """Kept window blocks follow their block to the host, if room can be made."""
        if not (window := block.window) or window.ids[0] >= self.total:
            return
        if window not in self._kept or not self._is_whole(window):
            return self.forget(window)
        spare_retained = self._retained_blocks_fit()
        while block.window and len(self._host_free) < len(window.ids) and self._host_leaves.ranks:
            if (
                spare_retained
                and not block.retained_s
                and self._host_leaves.lowest(True).retained_s
            ):
                break
            self._evict_from_host(spare_retained)
        if not block.window:  # the block itself was the one to go
            return
        if len(self._host_free) < len(window.ids):
            return self.forget(window)
        self._dequeue(window)
        sources, window.ids = window.ids, [self._host_free.popleft() for _ in window.ids]
        for source, target in zip(sources, window.ids, strict=True):
            self.transfers.move(source, target)
        self._free += sources

    def _remove(self, block: Block) -> None:
        if block.window:
            self.forget(block.window)
        super()._remove(block)

    def _dequeue(self, window: WindowBlocks) -> None:
        for queue in self._kept, self._spare:
            if window in queue:
                del queue[window]
                self.cached -= len(window.ids)

    def forget(self, window: WindowBlocks) -> None:
        """Free cached window blocks that no sequence uses."""
        owner = window.owner
        assert owner
        self._dequeue(window)
        for block_id in window.ids:
            (self._free if block_id < self.total else self._host_free).append(block_id)
        del self._by_key[owner_key(owner.hash or b"")]
        owner.window, owner.size = None, 1
        owner.charge(-self.shape.groups)
