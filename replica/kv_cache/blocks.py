"""A KV block's metadata, and the queue of blocks that can be evicted from a tier."""

import heapq
import math
from dataclasses import dataclass, field
from typing import TypeAlias

from replica.protocol.block_hashes import BlockHash


@dataclass(eq=False, slots=True)
class BlockRun:
    """Consecutive blocks that were freed together, and that the eviction policy ranks alike."""

    reuse_class: int
    freed_at: float
    num_blocks: int
    wanted_until: float = -math.inf  # a waiting request would hit it
    rank: float = 0.0
    epoch: int = -1  # of the policy, in which `rank` was computed


@dataclass(eq=False, slots=True)
class CacheAccount:
    """What one tenant, or one cache group, has of a cache that tenants share."""

    weight: float
    held: int = 0  # blocks
    in_use: int = 0  # of those
    sequences: int = 0  # with an allocation
    active_at: float = -math.inf
    # Each one's weight, and the time of its last request.
    tenants: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def load(self) -> float:
        return self.held / self.weight


@dataclass(eq=False, slots=True)
class WindowBlocks:
    """The sliding-window layers' KV for one block's tokens: a physical block for each KV group.

    Or a recurrent state, and once that is cached, its snapshot after the block's last token.
    """

    ids: list[int]  # all in one tier. Some are missing while a copy is under way.
    ref_count: int = 1
    ready_after: int = 0
    owner: "Block | None" = None  # once it is cached
    resumes: int = 0  # requests whose hit has ended with it
    is_branch: bool = False  # it is needed to resume at a point where prompts diverge
    # Of a snapshot.
    is_user_turn: bool = False  # it ends a prompt with a user's new message
    is_passed: bool = False  # its conversation has gone on
    previous: "Block | None" = None  # the nearest snapshot before it is at or above this block
    answer_end: "Block | None" = None  # of the last answer that was generated after it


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
    window: WindowBlocks | None = None
    # For the eviction policy.
    last_used: int = 0
    uses: int = 0  # requests that have hit it
    run: BlockRun | None = None
    retained_s: float = 0.0  # how long it is retained after each use, or 0 if it is not
    # Only where there are tenants.
    account: CacheAccount | None = None
    size: int = 1  # with its window blocks

    def charge(self, blocks: int) -> None:
        if account := self.account:
            account.held += blocks
            account.in_use += blocks if self.ref_count else 0


def hashes_up_to(last: Block, count: int) -> list[BlockHash]:
    """The hashes of a cached prefix's last `count` blocks."""
    blocks = [last]
    while len(blocks) < count and (parent := blocks[-1].parent):
        blocks.append(parent)
    return [block.hash or b"" for block in reversed(blocks)]


_Entry: TypeAlias = tuple[float, int, int, Block]  # its rank, its last use and a unique number


class EvictionQueue:
    """Blocks by rank, with the retained ones in a heap of their own.

    Of equal ranks, the least recently used comes first.
    Deletion is lazy: stale entries are skipped when popped.
    """

    def __init__(self) -> None:
        self.ranks: dict[Block, float] = {}
        self._ordinary: list[_Entry] = []
        self._retained: list[_Entry] = []
        self._pushes = 0  # breaks ties in the heaps

    def add(self, block: Block, rank: float) -> None:
        """Add it again when its retention ends."""
        self.ranks[block] = rank
        self._pushes += 1
        heap = self._retained if block.retained_s else self._ordinary
        heapq.heappush(heap, (rank, block.last_used, self._pushes, block))
        if len(heap) > 2 * len(self.ranks) + 64:
            live = sorted((r, b.last_used, -n, b) for n, (b, r) in enumerate(self.ranks.items()))
            self._ordinary = [entry for entry in live if not entry[-1].retained_s]
            self._retained = [entry for entry in live if entry[-1].retained_s]

    def discard(self, block: Block) -> None:
        self.ranks.pop(block, None)

    def pop_lowest(self, spare_retained: bool) -> Block:
        if self._retained:
            block = self.lowest(spare_retained)
            del self.ranks[block]
            return block
        while True:  # the usual case, kept free of calls
            rank, last_used, _, block = heapq.heappop(self._ordinary)
            if self.ranks.get(block) == rank and block.last_used == last_used:
                del self.ranks[block]
                return block

    def lowest(self, spare_retained: bool) -> Block:
        """With `spare_retained`, retained blocks come after all others but the pinned."""
        ordinary = self._top(self._ordinary, False)
        retained = self._top(self._retained, True)
        if ordinary and retained:
            spared = spare_retained and ordinary[0] < math.inf
            return (ordinary if spared else min(ordinary, retained))[-1]
        entry = ordinary or retained
        assert entry, "no block can be evicted"
        return entry[-1]

    def _top(self, heap: list[_Entry], retained: bool) -> _Entry | None:
        while heap:
            rank, last_used, _, block = entry = heap[0]
            is_current = self.ranks.get(block) == rank and block.last_used == last_used
            if is_current and bool(block.retained_s) is retained:
                return entry
            heapq.heappop(heap)
        return None
