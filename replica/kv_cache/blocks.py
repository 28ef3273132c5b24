"""A block of the cache, and the order in which unused ones leave a tier."""

import heapq
from dataclasses import dataclass

from replica.protocol.block_hashes import BlockHash


@dataclass(eq=False, slots=True)
class Block:
    id: int  # where its keys and values are: the device's places come first, then the host's
    refs: int = 1
    ready_after: int = 0  # the transfers that must be done for it to be in place
    # A block joins the tree once it is full and computed.
    hash: BlockHash | None = None
    parent: "Block | None" = None
    depth: int = 0
    children: int = 0
    device_children: int = 0
    # For the eviction rule.
    last_used: int = 0
    uses: int = 0  # requests that found it
    kind: int = -1


class EvictionQueue:
    """Blocks by rank. Heap entries are left behind when a block is used again."""

    def __init__(self) -> None:
        self.ranks: dict[Block, float] = {}
        self._heap: list[tuple[float, int, Block]] = []
        self._pushes = 0

    def add(self, block: Block, rank: float) -> None:
        self.ranks[block], self._pushes = rank, self._pushes + 1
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
