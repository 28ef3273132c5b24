"""Eviction policies. Their clock counts the blocks that sequences have freed."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from replica.kv_cache.blocks import Block
from replica.protocol.block_hashes import BlockHash, summary_key

_SYSTEM_PROMPT_USES = 16  # more than most conversations have turns
# A block's reuse class is its origin, and buckets of its uses and of its prompt's new tokens.
_CACHE_HIT, _PROMPT, _OUTPUT = range(3)
_USE_BUCKETS, _SIZE_BUCKETS = 5, 5
_NUM_CLASSES = 3 * _USE_BUCKETS * _SIZE_BUCKETS
_MAX_GHOSTS = 1 << 18
# These are multiples of the cache's capacity.
_GHOST_CAPACITIES = 4  # the ghost list's length
_HALF_LIFE = 30  # of the reuse statistics
_PRIOR = 0.05  # the weight of the prior that a class is reused at the average rate


class PrefixMatch(NamedTuple):
    """How a prompt matched the cache when it was admitted."""

    num_blocks: int = 0  # leading blocks that were cached, or in the ghost list
    turn: int = 0  # uses of the last of them, counting this one: a conversation's turn number


# An evicted block's (last_used, uses, reuse_class), kept to count the reuse that its eviction lost.
# It is a plain tuple because one is made for each eviction, and a NamedTuple is measurably slower.
_Ghost: TypeAlias = tuple[int, int, int]


class LeastRecentlyUsed:
    def __init__(self) -> None:
        self._now = 0

    def on_admit(self, found: Sequence[Block], missing: Sequence[BlockHash]) -> PrefixMatch:
        """A request is admitted, with cache hits on the blocks `found`."""
        for block in found:
            block.uses += 1
        return PrefixMatch(len(found), found[-1].uses if found else 0)

    def on_free(self, blocks: Sequence[Block], match: PrefixMatch, prompt_blocks: int) -> None:
        """A sequence is about to free its blocks. `blocks` are those in the prefix tree."""
        self._now += len(blocks)
        for block in blocks:
            block.last_used = self._now

    def rank(self, block: Block) -> float:
        """The block with the lowest rank is evicted first."""
        return block.last_used

    def on_evict(self, block: Block) -> None:
        """A block has been evicted from the last tier."""


class ReuseAwareLRU(LeastRecentlyUsed):
    """LRU that keeps a block longer if its class has more often been reused.

    If a class is reused with probability p, after an exponential wait of mean T, then a block of
    age a is worth p·exp(-a/T). Ordering by that is LRU with a head start of T·log(p). Both p and T
    are learned online.
    """

    def __init__(self, capacity: int, block_size: int) -> None:
        super().__init__()
        self._capacity, self._block_size = capacity, block_size
        # Decaying counts for each class: blocks that entered the cache, and those that were reused.
        self._inserted, self._reused = [0.0] * _NUM_CLASSES, [0.0] * _NUM_CLASSES
        self._total_wait = 0.0  # the total time from free to reuse
        self._head_starts = [0.0] * (_NUM_CLASSES + 1)  # the last, always 0, is for class -1
        self._updated_at = 0
        self._ghosts: OrderedDict[int, _Ghost] = OrderedDict()  # by summary key, oldest first

    def on_admit(self, found: Sequence[Block], missing: Sequence[BlockHash]) -> PrefixMatch:
        num_blocks, turn = super().on_admit(found, missing)
        reused, now, wait = self._reused, self._now, 0
        for block in found:  # as `_count_reuse`, without a call for each
            if block.reuse_class >= 0:
                reused[block.reuse_class] += 1
                wait += now - block.last_used
                block.reuse_class = -1
        self._total_wait += wait
        for block_hash in missing:
            if (ghost := self._ghosts.pop(summary_key(block_hash), None)) is None:
                break
            last_used, uses, reuse_class = ghost
            self._count_reuse(reuse_class, last_used)
            num_blocks, turn = num_blocks + 1, uses + 1
        return PrefixMatch(num_blocks, turn)

    def on_free(self, blocks: Sequence[Block], match: PrefixMatch, prompt_blocks: int) -> None:
        super().on_free(blocks, match, prompt_blocks)
        # A short addition to a cached prefix suggests a conversation, and a long one a document.
        new_tokens = max(0, prompt_blocks - match.num_blocks) * self._block_size
        size_bucket = min(((new_tokens // 512).bit_length() + 1) // 2, _SIZE_BUCKETS - 1)
        turn, inserted = match.turn, self._inserted
        for block in blocks[: match.num_blocks]:
            if block.uses < turn:
                block.uses = turn
        for origin, part in (_PROMPT, blocks[:prompt_blocks]), (_OUTPUT, blocks[prompt_blocks:]):
            uses = reuse_class = -1  # long runs of blocks have the same
            for block in part:
                if block.ref_count == 1 and block.reuse_class < 0:
                    if block.uses != uses:
                        uses = block.uses
                        reuse_class = _class_of(
                            _CACHE_HIT if uses else origin, uses or turn, size_bucket
                        )
                    block.reuse_class = reuse_class
                    inserted[reuse_class] += 1
        if self._now - self._updated_at > self._capacity / 8:
            self._update_head_starts()

    def rank(self, block: Block) -> float:
        return block.last_used + self._head_starts[block.reuse_class]

    def on_evict(self, block: Block) -> None:
        ghost = block.last_used, block.uses, block.reuse_class
        self._ghosts[summary_key(block.hash or b"")] = ghost
        if len(self._ghosts) > min(_GHOST_CAPACITIES * self._capacity, _MAX_GHOSTS):
            self._ghosts.popitem(last=False)

    def _count_reuse(self, reuse_class: int, last_used: int) -> None:
        if reuse_class >= 0:
            self._reused[reuse_class] += 1
            self._total_wait += self._now - last_used

    def _update_head_starts(self) -> None:
        elapsed, self._updated_at = self._now - self._updated_at, self._now
        if reuses := sum(self._reused):
            mean, wait = reuses / sum(self._inserted), self._total_wait / reuses
            prior = _PRIOR * self._capacity
            self._head_starts[:_NUM_CLASSES] = (
                max(wait, self._capacity) * math.log((reused / mean + prior) / (inserted + prior))
                for reused, inserted in zip(self._reused, self._inserted, strict=True)
            )
        decay = 0.5 ** (elapsed / (_HALF_LIFE * self._capacity))
        self._inserted = [decay * count for count in self._inserted]
        self._reused = [decay * count for count in self._reused]
        self._total_wait *= decay


def _class_of(origin: int, uses: int, size_bucket: int) -> int:
    use_bucket = min(uses, 3) + (uses >= _SYSTEM_PROMPT_USES)
    return (origin * _USE_BUCKETS + use_bucket) * _SIZE_BUCKETS + size_bucket
