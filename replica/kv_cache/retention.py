"""Tracks the blocks that clients have asked to keep, and until when."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter

from replica.kv_cache.blocks import Block
from replica.protocol.requests import RetainedPrefix

MAX_RETAINED_SHARE = 0.5  # of the blocks of both tiers that are not pinned


class Retention:
    """A block is retained for at least as long as its children, so these blocks form prefixes."""

    def __init__(self, block_size: int, clock: Callable[[], float]) -> None:
        self.num_blocks = 0
        self._block_size, self._clock = block_size, clock
        # For each of the few lifetimes, its blocks' deadlines, soonest first.
        self._deadlines = defaultdict[float, OrderedDict[Block, float]](OrderedDict)

    def on_use(self, blocks: Sequence[Block], asked: Sequence[RetainedPrefix]) -> None:
        """Retain what a sequence asks of its blocks, and renew those that are retained already.

        The blocks are in the prefix tree and referenced, so they are in no eviction queue.
        """
        for tokens, seconds in asked:
            for block in islice(blocks, -(-tokens // self._block_size)):
                if block.retained_s < seconds:
                    if block.retained_s:
                        self.release(block)
                    block.retained_s = seconds
                    self.num_blocks += 1
        now = self._clock()
        for seconds, group in groupby(blocks, attrgetter("retained_s")):
            if not seconds:
                break
            deadlines, deadline = self._deadlines[seconds], now + seconds
            for block in group:
                deadlines[block] = deadline
                deadlines.move_to_end(block)

    def release(self, block: Block) -> None:
        self._deadlines[block.retained_s].pop(block, None)
        block.retained_s = 0.0
        self.num_blocks -= 1

    def expire(self) -> Iterator[Block]:
        """Release the blocks whose time is up, and yield each."""
        now = self._clock()
        for deadlines in self._deadlines.values():
            while deadlines and deadlines[block := next(iter(deadlines))] <= now:
                self.release(block)
                yield block

    def check(self, stored: Sequence[Block]) -> None:
        """Assert that it lists just the retained ones of the prefix tree's blocks."""
        listed = [(b, seconds) for seconds, blocks in self._deadlines.items() for b in blocks]
        assert set(listed) == {(block, block.retained_s) for block in stored if block.retained_s}
        assert len(listed) == self.num_blocks
        assert all(b.parent.retained_s >= b.retained_s for b in stored if b.parent)
