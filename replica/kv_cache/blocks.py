"""A KV block's metadata, and the queue of blocks that can be evicted from a tier."""

import heapq
from dataclasses import dataclass

from replica.protocol.block_hashes import BlockHash


@dataclass(eq=False, slots=True)
class Block:
    id: int  # the physical block: device ids come first, and then host ids
    ref_count: int = 1
    ready_after: int = 0  # its KV is in place once this many transfers are done
    # A block joins the prefix tree once it is full and computed.
    hash: BlockHash | None = None
    parent: "Block | None" = None
    depth: int = 0
    num_children: int = 0
    num_device_children: int = 0
    # For the eviction policy.
    last_used: int = 0
    uses: int = 0  # requests that have hit it
    reuse_class: int = -1  # its reuse class, or -1 if it has none


class EvictionQueue:
    """A min-heap of blocks by rank. Deletion is lazy: stale entries are skipped when popped."""

    def __init__(self) -> None:
        self.ranks: dict[Block, float] = {}
        self._heap: list[tuple[float, int, Block]] = []
        self._pushes = 0  # breaks ties in the heap

    def add(self, block: Block, rank: float) -> None:
        self.ranks[block] = rank
        self._pushes += 1
        heapq.heappush(self._heap, (rank, self._pushes, block))
        if len(self._heap) > 2 * len(self.ranks) + 64:
            self._heap = sorted((rank, -n, b) for n, (b, rank) in enumerate(self.ranks.items()))

    def discard(self, block: Block) -> None:
        self.ranks.pop(block, None)

    def pop_lowest(self) -> Block:
        while True:
            rank, _, block = heapq.heappop(self._heap)
            if self.ranks.get(block) == rank:
                del self.ranks[block]
                return block
