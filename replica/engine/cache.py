"""Which blocks are free, in use or cached. The keys and values themselves are the worker's."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from replica.engine.summary import Summary
from replica.protocol import BlockHash, is_landmark, summary_key


@dataclass(eq=False, slots=True)
class Block:
    id: int
    refs: int = 1
    last_used: int = 0
    # A block joins the tree once it is full and computed.
    hash: BlockHash | None = None
    parent: "Block | None" = None
    depth: int = 0
    children: int = 0


# Ranks an unused leaf. The lowest is evicted first.
EvictionRule: TypeAlias = Callable[[Block], float]


def least_recently_used(block: Block) -> float:
    return block.last_used


class BlockCache:
    """A tree of blocks by hash. Whoever holds a block also holds all of its ancestors."""

    def __init__(self, total: int, rule: EvictionRule = least_recently_used) -> None:
        self.total = total
        self.cached = 0  # blocks in the tree that nobody holds
        self.evictions = 0
        self.summary = Summary()
        self._rule = rule
        self._free = list(reversed(range(total)))
        self._tree: dict[BlockHash, Block] = {}
        self._releases = 0
        # Heap entries are left behind when a leaf is used again. `_leaves` says which are current.
        self._heap: list[tuple[float, int]] = []
        self._leaves: dict[int, tuple[float, Block]] = {}

    @property
    def available(self) -> int:
        return len(self._free) + self.cached

    def match(self, hashes: Sequence[BlockHash], guess: int = 0) -> int:
        """Count the leading hashes that are stored. An earlier count as `guess` saves time."""
        while guess and hashes[guess - 1] not in self._tree:
            guess -= 1
        while guess < len(hashes) and hashes[guess] in self._tree:
            guess += 1
        return guess

    def unheld(self, hashes: Iterable[BlockHash]) -> int:
        """How many of these stored blocks count as `available` until they are acquired."""
        return sum(self._tree[block_hash].refs == 0 for block_hash in hashes)

    def acquire(self, block_hash: BlockHash) -> Block:
        block = self._tree[block_hash]
        if block.refs == 0:
            self.cached -= 1
            self._leaves.pop(block.id, None)
        block.refs += 1
        return block

    def allocate(self) -> Block:
        if not self._free:
            self.evict()
        return Block(self._free.pop())

    def publish(self, block: Block, block_hash: BlockHash, parent: Block | None) -> Block:
        """Put a computed block in the tree, or exchange it for an equal one that is there."""
        if block_hash in self._tree:
            self.release([block])
            return self.acquire(block_hash)
        block.hash, block.parent, block.depth = (
            block_hash,
            parent,
            parent.depth + 1 if parent else 1,
        )
        if parent:
            parent.children += 1
        self._tree[block_hash] = block
        if is_landmark(block.depth):
            self.summary.add([summary_key(block_hash)])
        return block

    def release(self, blocks: Iterable[Block]) -> None:
        self._releases += 1
        for block in blocks:
            block.refs -= 1
            block.last_used = self._releases
            if block.refs == 0 and block.hash is None:
                self._free.append(block.id)
            elif block.refs == 0:
                self.cached += 1
                self._offer(block)

    def evict(self) -> None:
        """Free the cached leaf that the rule ranks lowest."""
        while True:
            rank, block_id = heapq.heappop(self._heap)
            if block_id in self._leaves and self._leaves[block_id][0] == rank:
                self.evictions += 1
                return self._remove(self._leaves[block_id][1])

    def forget(self, hashes: Sequence[BlockHash]) -> None:
        """Free the end of a chain, as far back as nothing else depends on it."""
        for block_hash in reversed(hashes):
            block = self._tree.get(block_hash)
            if block and block.id in self._leaves:
                self._remove(block)

    def check(self, tables: Iterable[Sequence[Block]]) -> None:
        """Assert that each block is exactly one of free, in use by `tables`, or cached."""
        holders = Counter(block for table in tables for block in table)
        stored = list(self._tree.values())
        cached = [block for block in stored if block not in holders]
        ids = self._free + [block.id for block in (*holders, *cached)]
        assert sorted(ids) == list(range(self.total)), "a block is lost or counted twice"
        assert all(block.refs == holders[block] for block in (*holders, *cached))
        assert all(block.hash or count == 1 for block, count in holders.items())
        assert self.cached == len(cached)
        children = Counter(block.parent for block in stored)
        for block in stored:
            assert block.children == children[block]
            if parent := block.parent:
                assert self._tree.get(parent.hash or b"") is parent, "a parent was evicted first"
                assert parent.refs >= block.refs
        assert set(self._leaves) == {block.id for block in cached if not block.children}
        assert {(rank, key) for key, (rank, _) in self._leaves.items()} <= set(self._heap)

    def _offer(self, block: Block) -> None:
        """Let a block be evicted, if it is an unused leaf."""
        if block.refs or block.children:
            return
        rank = self._rule(block)
        self._leaves[block.id] = rank, block
        heapq.heappush(self._heap, (rank, block.id))
        if len(self._heap) > 2 * len(self._leaves) + 64:
            self._heap = sorted((rank, key) for key, (rank, _) in self._leaves.items())

    def _remove(self, block: Block) -> None:
        assert block.hash is not None
        del self._leaves[block.id], self._tree[block.hash]
        if is_landmark(block.depth):
            self.summary.remove([summary_key(block.hash)])
        self.cached -= 1
        self._free.append(block.id)
        if block.parent:
            block.parent.children -= 1
            self._offer(block.parent)
