"""Which blocks are free, in use or cached. The keys and values themselves are the worker's."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from replica.kv_cache.blocks import Block, EvictionQueue
from replica.kv_cache.eviction import LeastRecentlyUsed
from replica.kv_cache.summary import CacheSummary
from replica.kv_cache.transfers import TransferQueue
from replica.protocol.block_hashes import BlockHash, is_summary_depth, summary_key


class BlockPool:
    """A tree of blocks by hash, on the device and then on the host.

    Whoever holds a block also holds all of its ancestors, and they are all on the device.
    """

    def __init__(
        self,
        total: int,
        eviction: LeastRecentlyUsed | None = None,
        host: int = 0,
        block_size: int = 16,
    ) -> None:
        self.total, self.host_total, self.eviction = total, host, eviction or LeastRecentlyUsed()
        self.cached = 0  # blocks in the tree, on the device, that nobody holds
        self.evictions = self.restored_blocks = 0
        self.tree: dict[BlockHash, Block] = {}
        self.pinned: set[BlockHash] = set()  # evicted only when nothing else can be
        self.summary, self.host_summary = CacheSummary(), CacheSummary()
        self.transfers = TransferQueue(total, block_size)
        self._free, self._host_free = deque(range(total)), deque(range(total, total + host))
        self._leaves, self._host_leaves = EvictionQueue(), EvictionQueue()

    @property
    def available(self) -> int:
        return len(self._free) + self.cached

    @property
    def on_host(self) -> int:
        return self.host_total - len(self._host_free)

    def match(self, hashes: Sequence[BlockHash], guess: int = 0) -> int:
        """Count the leading hashes that are stored. An earlier count as `guess` saves time."""
        while guess and hashes[guess - 1] not in self.tree:
            guess -= 1
        while guess < len(hashes) and hashes[guess] in self.tree:
            guess += 1
        return guess

    def count_unreferenced(self, hashes: Sequence[BlockHash]) -> int:
        """How much of `available` it would take to acquire this stored chain."""
        low, high = 0, len(hashes)
        while low < high:  # those that are held come first
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.tree[hashes[middle]].refs else (low, middle)
        return len(hashes) - low

    def acquire(self, hashes: Sequence[BlockHash]) -> list[Block]:
        """Hold a stored chain, and bring back what the host has of it."""
        blocks = [self.tree[block_hash] for block_hash in hashes]
        for block in blocks:
            self._add_ref(block)
        on_host = [block for block in blocks if block.id >= self.total]
        self._make_room(len(on_host))
        for block in on_host:
            source = block.id
            self._bring_to_device(block, self._free.popleft())
            block.ready_after = self.transfers.move(source, block.id)
        self.restored_blocks += len(on_host)
        return blocks

    def allocate(self) -> Block:
        if not self._free:
            self.evict()
        # With a host tier, the place that has been free longest is the surest to be copied out.
        return Block(self._free.popleft())

    def keep_free(self, blocks: int) -> None:
        """Evict ahead of need. It waits until half are gone, to make fewer transfers."""
        if 2 * len(self._free) < blocks:
            self._make_room(blocks)

    def cache_block(self, block: Block, block_hash: BlockHash, parent: Block | None) -> Block:
        """Put a computed block in the tree, or exchange it for an equal one that is there."""
        if equal := self.tree.get(block_hash):
            self._add_ref(equal)
            if equal.id >= self.total:
                self._bring_to_device(equal, block.id)
            else:
                self.free([block])
            return equal
        block.hash, block.parent, block.depth = block_hash, parent, 1
        if parent:
            block.depth += parent.depth
            parent.children += 1
            parent.device_children += 1
        self.tree[block_hash] = block
        self.summary.add(_keys(block))
        return block

    def free(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.refs -= 1
            if block.refs == 0 and block.hash is None:
                self._free.appendleft(block.id)
            elif block.refs == 0:
                self.cached += 1
                self._mark_evictable(block)

    def evict(self) -> None:
        """Free the place of the device's lowest leaf, which moves to the host if it can."""
        block = self._leaves.pop_lowest()
        if not self._host_free and self._host_leaves.ranks:
            self._drop(self._host_leaves.pop_lowest())
        if not self._host_free:
            return self._drop(block)
        target = self._host_free.popleft()
        self.transfers.move(block.id, target)
        self._leave_device(block)
        block.id = target
        self.host_summary.add(_keys(block))
        self._mark_evictable(block)

    def discard(self, hashes: Sequence[BlockHash]) -> None:
        """Free the end of a chain, as far back as nothing else depends on it."""
        for block_hash in reversed(hashes):
            block = self.tree.get(block_hash)
            if block and not block.refs and not block.children:
                self._remove(block)

    def check(self, tables: Iterable[Sequence[Block]]) -> None:
        """Assert that each place is exactly one of free, in use by `tables`, or cached."""
        holders = Counter(block for table in tables for block in table)
        stored = list(self.tree.values())
        unused = [block for block in stored if block not in holders]
        cached = [block for block in unused if block.id < self.total]
        ids = [*self._free, *self._host_free, *(block.id for block in (*holders, *unused))]
        assert sorted(ids) == list(range(self.total + self.host_total)), "lost, or counted twice"
        assert all(block.refs == holders[block] for block in (*holders, *unused))
        assert all(b.id < self.total and (b.hash or count == 1) for b, count in holders.items())
        assert self.cached == len(cached)
        children = Counter(block.parent for block in stored)
        on_device = Counter(block.parent for block in stored if block.id < self.total)
        for block in stored:
            assert (block.children, block.device_children) == (children[block], on_device[block])
            assert block.id < self.total or not block.device_children
            if parent := block.parent:
                assert self.tree.get(parent.hash or b"") is parent, "a parent was evicted first"
                assert parent.refs >= block.refs
        assert set(self._leaves.ranks) == {block for block in cached if not block.device_children}
        on_host = {block for block in unused if block.id >= self.total and not block.children}
        assert set(self._host_leaves.ranks) == on_host

    def _make_room(self, blocks: int) -> None:
        while len(self._free) < blocks and self.cached:
            self.evict()

    def _add_ref(self, block: Block) -> None:
        if block.refs == 0:
            self.cached -= block.id < self.total
            (self._leaves if block.id < self.total else self._host_leaves).discard(block)
        block.refs += 1

    def _mark_evictable(self, block: Block) -> None:
        """Let a block be evicted, if it is an unused leaf of its tier."""
        on_device = block.id < self.total
        if not block.refs and not (block.device_children if on_device else block.children):
            rank = math.inf if block.hash in self.pinned else self.eviction.rank(block)
            (self._leaves if on_device else self._host_leaves).add(block, rank)

    def _bring_to_device(self, block: Block, place: int) -> None:
        self._leave_host(block)
        block.id = place
        self.summary.add(_keys(block))
        if block.parent:
            block.parent.device_children += 1

    def _leave_host(self, block: Block) -> None:
        self._host_free.append(block.id)
        self.host_summary.remove(_keys(block))

    def _leave_device(self, block: Block) -> None:
        self._free.append(block.id)
        self.summary.remove(_keys(block))
        self.cached -= 1
        if block.parent:
            block.parent.device_children -= 1
            self._mark_evictable(block.parent)

    def _drop(self, block: Block) -> None:
        self.evictions += 1
        self.eviction.evicted(block)
        self._remove(block)

    def _remove(self, block: Block) -> None:
        del self.tree[block.hash or b""]
        if block.parent:
            block.parent.children -= 1
        if block.id < self.total:
            self._leaves.discard(block)
            return self._leave_device(block)
        self._host_leaves.discard(block)
        self._leave_host(block)
        if block.parent and block.parent.id >= self.total:
            self._mark_evictable(block.parent)


def _keys(block: Block) -> tuple[int, ...]:
    return (summary_key(block.hash or b""),) if is_summary_depth(block.depth) else ()
