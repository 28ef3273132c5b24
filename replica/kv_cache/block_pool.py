"""Tracks which KV blocks are free, in use or cached. The tensors themselves are the worker's."""

import math
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from replica.kv_cache.blocks import Block, CacheAccount, EvictionQueue
from replica.kv_cache.eviction import LeastRecentlyUsed
from replica.kv_cache.retention import MAX_RETAINED_SHARE, Retention
from replica.kv_cache.shares import CacheShares, SharedEvictionQueue
from replica.kv_cache.summary import CacheSummary
from replica.kv_cache.transfers import TransferQueue
from replica.kv_cache.windows.hashes import WindowShape
from replica.protocol.block_hashes import BlockHash, is_summary_depth, summary_key

_RERANK_BATCH = 256  # leaves


class BlockPool:
    """The block allocator and the prefix tree, over a device tier and a host tier.

    A sequence that references a block also references all of its ancestors, and they are all on the
    device. So only leaves are evicted.
    """

    shape = WindowShape()
    lists_snapshots = False  # see `EngineStats`

    def __init__(
        self,
        total: int,
        eviction: LeastRecentlyUsed | None = None,
        host: int = 0,
        block_size: int = 16,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.total, self.host_total, self.eviction = total, host, eviction or LeastRecentlyUsed()
        self.cached = 0  # device blocks in the tree that no sequence references
        self.evictions = self.restored_blocks = 0
        self.tree: dict[BlockHash, Block] = {}
        self.pinned: set[BlockHash] = set()  # evicted only when nothing else can be
        self.retention = Retention(block_size, clock)
        self.summary, self.host_summary = CacheSummary(), CacheSummary()
        self.transfers = TransferQueue(total, block_size)
        self._free, self._host_free = deque(range(total)), deque(range(total, total + host))
        self._leaves, self._host_leaves = EvictionQueue(), EvictionQueue()
        self._stale: list[Block] = []  # leaves that are yet to be ranked again
        self._rerank_after = 0  # evictions
        self.shares: CacheShares | None = None

    def share_between_tenants(self, clock: Callable[[], float]) -> None:
        """Call it before any block is allocated."""
        self.shares = shares = CacheShares(self.total, self.host_total, clock)
        self._leaves, self._host_leaves = SharedEvictionQueue(shares), SharedEvictionQueue(shares)

    @property
    def available(self) -> int:
        """Device blocks that can be allocated: free, or cached and evictable."""
        return len(self._free) + self.cached

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def on_host(self) -> int:
        return self.host_total - len(self._host_free)

    def summaries(self) -> tuple[CacheSummary, CacheSummary]:
        """What to report to routers, of the device and of the host."""
        return self.summary, self.host_summary

    def match(self, hashes: Sequence[BlockHash], hint: int = 0) -> int:
        """Count the leading hashes that are cached. An earlier count as `hint` saves time."""
        tree = self.tree
        if hint and hashes[hint - 1] not in tree:
            hint = 0
        if hint == len(hashes) or hashes[hint] not in tree:
            return hint
        # The tree has the parent of each of its blocks.
        return bisect_left(hashes, True, hint, key=lambda block_hash: block_hash not in tree)

    def resumable(self, hashes: Sequence[BlockHash], matched: int | None = None) -> int:
        """After how many blocks a sequence could go on, given its `match` if that is known."""
        return self.match(hashes) if matched is None else matched

    def match_chain(self, chain: Sequence[BlockHash], hint: int = 0) -> int:
        """As `match`, for a chain that may end with window blocks: see `windows/hashes.py`."""
        return self.match(chain, hint)

    def ids_of(self, hashes: Sequence[BlockHash]) -> list[int]:
        """The ids of the leading blocks that are cached, of any part of a chain."""
        return [self.tree[block_hash].id for block_hash in hashes[: self.match(hashes)]]

    def count_unreferenced(self, hashes: Sequence[BlockHash]) -> int:
        """How many `available` blocks it would take to acquire this cached prefix."""
        # Referenced blocks come first.
        return len(hashes) - bisect_left(hashes, True, key=lambda h: not self.tree[h].ref_count)

    def acquire(self, hashes: Sequence[BlockHash]) -> list[Block]:
        """Reference a cached prefix, and queue loads for those of its blocks on the host."""
        blocks = [*map(self.tree.__getitem__, hashes)]
        # Those on the device come first, and only the last of them can be a leaf.
        on_device = bisect_left(blocks, True, key=lambda block: block.id >= self.total)
        on_host = blocks[on_device:]
        inner = [] if self.shares else blocks[: max(0, on_device - 1)]  # a shortcut past `_add_ref`
        self.cached -= self.count_unreferenced(hashes[: len(inner)])
        for block in inner:
            block.ref_count += 1
        for block in blocks[len(inner) :]:
            self._add_ref(block)
        self._evict_until_free(len(on_host))
        for block in on_host:
            source = block.id
            self._move_to_device(block, self._free.popleft())
            block.ready_after = self.transfers.move(source, block.id)
        self.restored_blocks += len(on_host)
        return blocks

    def allocate(self, account: CacheAccount | None = None) -> Block:
        if not self._free:
            self.evict()
        # Take the id that has been free longest: its offload is the likeliest to be done.
        block = Block(self._free.popleft())
        if account:
            block.account = account
            block.charge(1)
        return block

    def keep_free(self, blocks: int) -> None:
        """Evict ahead of need, until `blocks` are free.

        It waits until fewer than half of that are, so that offloads go in fewer, larger transfers.
        """
        if 2 * len(self._free) < blocks:
            self._evict_until_free(blocks)

    def cache_block(self, block: Block, block_hash: BlockHash, parent: Block | None) -> Block:
        """Add a computed block to the prefix tree. If its hash is there, return that block."""
        if existing := self.tree.get(block_hash):
            self._add_ref(existing)
            if existing.id >= self.total:
                self._move_to_device(existing, block.id)
                block.charge(-1)
            else:
                self.free([block])
            return existing
        block.hash, block.parent, block.depth = block_hash, parent, 1
        if parent:
            block.depth += parent.depth
            parent.num_children += 1
            parent.num_device_children += 1
        self.tree[block_hash] = block
        self.summary.add(self._summary_keys(block))
        return block

    def free(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.ref_count -= 1
            if block.ref_count:
                continue
            if account := block.account:
                account.in_use -= block.size
                account.held -= block.hash is None
            if block.hash is None:
                self._free.appendleft(block.id)
                continue
            self.cached += 1
            if not block.num_device_children:  # which saves a call for nearly every block
                self._mark_evictable(block)

    def evict(self) -> None:
        """Free at least one of the device's cached blocks."""
        self._evict_leaf()

    def _evict_leaf(self) -> None:
        """Evict the device's lowest-ranked leaf: to the host tier if it has room, or for good.

        Retained blocks are the last to be lost while they fit their share. Beyond it they compete
        as any others do, so the share goes to those that the policy ranks highest.
        """
        self._rerank()
        spare = self.retention.num_blocks > 0 and self._retained_blocks_fit()
        # A move to the host loses nothing, unless it would push a retained block out of there.
        must_drop = spare and not self._host_has_ordinary_room()
        # Or unless the host lacks room for a retained block's window.
        block = self._leaves.pop_lowest(must_drop or (spare and self.shape.groups > 0))
        if must_drop and self.shares:  # another tenant's marks must not cost this one its share
            must_drop = self.shares.is_largest(block.account)
        if must_drop and not (block.retained_s or block.num_children or block.hash in self.pinned):
            return self._drop(block)
        if not self._host_free and self._host_leaves.ranks:
            self._evict_from_host(spare)
        if not self._host_free:
            return self._drop(block)
        target = self._host_free.popleft()
        self.transfers.move(block.id, target)
        self._release_device_id(block)
        block.id = target
        self.host_summary.add(self._summary_keys(block))
        self._mark_evictable(block)
        self._on_offload(block)

    def expire_retention(self) -> None:
        """Blocks whose time is up stay cached, at the rank that they would have had anyway."""
        for block in self.retention.expire():
            leaves = self._leaves if block.id < self.total else self._host_leaves
            if block in leaves.ranks:
                leaves.add(block, leaves.ranks[block])

    def discard(self, hashes: Sequence[BlockHash]) -> None:
        """Drop a prefix's blocks from its end, as far back as nothing else depends on them."""
        for block_hash in reversed(hashes):
            block = self.tree.get(block_hash)
            if block and not block.ref_count and not block.num_children:
                self._remove(block)

    def check(self, tables: Iterable[Sequence[Block]]) -> None:
        """Assert that each block id is exactly one of free, in use by `tables`, or cached."""
        ref_counts = Counter(block for table in tables for block in table)
        stored = list(self.tree.values())
        unused = [block for block in stored if block not in ref_counts]
        cached = [block for block in unused if block.id < self.total]
        other_ids, other_cached = self._other_blocks()
        ids = [*self._free, *self._host_free, *other_ids]
        ids += (block.id for block in (*ref_counts, *unused))
        assert sorted(ids) == list(range(self.total + self.host_total)), "lost, or counted twice"
        assert all(block.ref_count == ref_counts[block] for block in (*ref_counts, *unused))
        assert all(b.id < self.total and (b.hash or count == 1) for b, count in ref_counts.items())
        assert self.cached == len(cached) + other_cached
        child_counts = Counter(block.parent for block in stored)
        on_device = Counter(block.parent for block in stored if block.id < self.total)
        for block in stored:
            assert block.num_children == child_counts[block]
            assert block.num_device_children == on_device[block]
            assert block.id < self.total or not block.num_device_children
            if parent := block.parent:
                assert self.tree.get(parent.hash or b"") is parent, "a parent was evicted first"
                assert parent.ref_count >= block.ref_count
        assert set(self._leaves.ranks) == {
            block for block in cached if not block.num_device_children
        }
        on_host = {block for block in unused if block.id >= self.total and not block.num_children}
        assert set(self._host_leaves.ranks) == on_host
        self.retention.check(stored)
        if self.shares:
            self.shares.check([*ref_counts, *unused])

    def _summary_keys(self, block: Block) -> tuple[int, ...]:
        """The block's summary key, if summaries list blocks at its depth."""
        return (summary_key(block.hash or b""),) if is_summary_depth(block.depth) else ()

    def _other_blocks(self) -> tuple[list[int], int]:
        """For `check`: the ids that a subclass holds, and how many of them count as `cached`."""
        return [], 0

    def _evict_from_host(self, spare_retained: bool) -> None:
        self._drop(self._host_leaves.pop_lowest(spare_retained))

    def _on_offload(self, block: Block) -> None:
        """A block has moved to the host tier."""

    def _rerank(self) -> None:
        """Ranks change with age. Many leaves are ranked a batch at a time, and less often."""
        if self._rerank_after:
            self._rerank_after -= 1
            return
        if not self._stale and self.eviction.advance():
            self._stale = [*self._leaves.ranks, *self._host_leaves.ranks]
        for block in self._stale[-_RERANK_BATCH:]:
            if block in self._leaves.ranks or block in self._host_leaves.ranks:
                self._mark_evictable(block)
        self._rerank_after = min(len(self._stale), _RERANK_BATCH) // 8
        del self._stale[-_RERANK_BATCH:]

    def _num_retained_blocks(self) -> int:
        return self.retention.num_blocks

    def _retained_blocks_fit(self) -> bool:
        unpinned = self.total + self.host_total - len(self.pinned)
        return self._num_retained_blocks() <= MAX_RETAINED_SHARE * unpinned

    def _host_has_ordinary_room(self) -> bool:
        """Whether the host tier can take a block without losing a retained one."""
        if self._host_free or not self._host_leaves.ranks:
            return bool(self._host_free)
        return not self._host_leaves.lowest(spare_retained=True).retained_s

    def _evict_until_free(self, blocks: int) -> None:
        while len(self._free) < blocks and self.cached:
            self.evict()

    def _add_ref(self, block: Block) -> None:
        if block.ref_count == 0:
            self.cached -= block.id < self.total
            (self._leaves if block.id < self.total else self._host_leaves).discard(block)
            if block.account:
                block.account.in_use += block.size
        block.ref_count += 1

    def _mark_evictable(self, block: Block) -> None:
        """Queue a block for eviction, if it is an unreferenced leaf of its tier."""
        on_device = block.id < self.total
        if not block.ref_count and not (
            block.num_device_children if on_device else block.num_children
        ):
            (self._leaves if on_device else self._host_leaves).add(block, self._rank(block))

    def _rank(self, block: Block) -> float:
        return math.inf if block.hash in self.pinned else self.eviction.rank(block)

    def _move_to_device(self, block: Block, block_id: int) -> None:
        self._release_host_id(block)
        block.id = block_id
        self.summary.add(self._summary_keys(block))
        if block.parent:
            block.parent.num_device_children += 1

    def _release_host_id(self, block: Block) -> None:
        self._host_free.append(block.id)
        self.host_summary.remove(self._summary_keys(block))

    def _release_device_id(self, block: Block) -> None:
        self._free.append(block.id)
        self.summary.remove(self._summary_keys(block))
        self.cached -= 1
        if block.parent:
            block.parent.num_device_children -= 1
            self._mark_evictable(block.parent)

    def _drop(self, block: Block) -> None:
        self.evictions += 1
        self._remove(block)

    def _remove(self, block: Block) -> None:
        del self.tree[block.hash or b""]
        self.eviction.on_evict(block)
        block.charge(-1)
        if block.retained_s:
            self.retention.release(block)
        if block.parent:
            block.parent.num_children -= 1
        if block.id < self.total:
            self._leaves.discard(block)
            return self._release_device_id(block)
        self._host_leaves.discard(block)
        self._release_host_id(block)
        if block.parent and block.parent.id >= self.total:
            self._mark_evictable(block.parent)
