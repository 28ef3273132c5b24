"""Which unused block to give up. Time is counted in blocks that sequences have let go of."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from replica.kv_cache.blocks import Block
from replica.protocol.block_hashes import BlockHash, summary_key

_SYSTEM_PROMPT_USES = 16  # more than most conversations have turns
_LEVELS, _SIZES = 5, 5
_FOUND, _ADDED, _ANSWERED = range(3)  # how a block came to be in a sequence
_KINDS = 3 * _LEVELS * _SIZES
_REMEMBERED, _MAX_REMEMBERED = 4, 1 << 18  # evictions, in caches' worth and in all
_MEMORY = 30  # caches' worth of blocks, after which what was learned counts for half
_PRIOR = 0.05  # caches' worth of evidence that a kind is like the average


class PrefixMatch(NamedTuple):
    """What a cache knew of a prompt when it arrived."""

    known: int = 0  # leading blocks, stored or remembered
    turn: int = 0  # uses of the last of them, with this one: a conversation's depth


class LeastRecentlyUsed:
    def __init__(self) -> None:
        self._now = 0

    def on_admit(self, found: Sequence[Block], missing: Sequence[BlockHash]) -> PrefixMatch:
        """A request starts with the blocks `found`."""
        for block in found:
            block.uses += 1
        return PrefixMatch(len(found), found[-1].uses if found else 0)

    def on_free(self, blocks: Sequence[Block], match: PrefixMatch, prompt_blocks: int) -> None:
        """A sequence is about to release its blocks, of which these are in the tree."""
        self._now += len(blocks)
        for block in blocks:
            block.last_used = self._now

    def rank(self, block: Block) -> float:
        """The lowest goes first."""
        return block.last_used

    def evicted(self, block: Block) -> None:
        """A block has left the last tier."""


class LikelyReuse(LeastRecentlyUsed):
    """Keeps longer the kinds of block that have more often been asked for again.

    If a kind is reused with chance p, after an exponential wait of mean T, then a block of age a is
    worth p·exp(-a/T). Ordering by that is LRU with a head start of T·log(p), and both are learned.
    """

    def __init__(self, capacity: int, block_size: int) -> None:
        super().__init__()
        self._capacity, self._block_size = capacity, block_size
        self._offered, self._reused, self._waited = [0.0] * _KINDS, [0.0] * _KINDS, 0.0
        self._head_starts, self._learned_at = [0.0] * (_KINDS + 1), 0
        # By key: when it was last used, its uses, and its kind.
        self._remembered: OrderedDict[int, tuple[int, int, int]] = OrderedDict()

    def on_admit(self, found: Sequence[Block], missing: Sequence[BlockHash]) -> PrefixMatch:
        known, turn = super().on_admit(found, missing)
        for block in found:
            self._count_reuse(block.kind, block.last_used)
            block.kind = -1
        for block_hash in missing:
            if (memory := self._remembered.pop(summary_key(block_hash), None)) is None:
                break
            last_used, uses, kind = memory
            self._count_reuse(kind, last_used)
            known, turn = known + 1, uses + 1
        return PrefixMatch(known, turn)

    def on_free(self, blocks: Sequence[Block], match: PrefixMatch, prompt_blocks: int) -> None:
        super().on_free(blocks, match, prompt_blocks)
        # A short addition to a known prompt is a conversation. A long one is a document.
        added = max(0, prompt_blocks - match.known) * self._block_size
        size = min(((added // 512).bit_length() + 1) // 2, _SIZES - 1)
        for index, block in enumerate(blocks):
            if index < match.known:
                block.uses = max(block.uses, match.turn)
            if block.refs == 1 and block.kind < 0:
                origin = _FOUND if block.uses else _ADDED if index < prompt_blocks else _ANSWERED
                uses = block.uses or match.turn
                level = min(uses, 3) + (uses >= _SYSTEM_PROMPT_USES)
                block.kind = (origin * _LEVELS + level) * _SIZES + size
                self._offered[block.kind] += 1
        if self._now - self._learned_at > self._capacity / 8:
            self._learn()

    def rank(self, block: Block) -> float:
        return block.last_used + self._head_starts[block.kind]

    def evicted(self, block: Block) -> None:
        self._remembered[summary_key(block.hash or b"")] = block.last_used, block.uses, block.kind
        if len(self._remembered) > min(_REMEMBERED * self._capacity, _MAX_REMEMBERED):
            self._remembered.popitem(last=False)

    def _count_reuse(self, kind: int, last_used: int) -> None:
        if kind >= 0:
            self._reused[kind] += 1
            self._waited += self._now - last_used

    def _learn(self) -> None:
        elapsed, self._learned_at = self._now - self._learned_at, self._now
        if reuses := sum(self._reused):
            mean, wait = reuses / sum(self._offered), self._waited / reuses
            prior = _PRIOR * self._capacity
            self._head_starts[:_KINDS] = (
                max(wait, self._capacity) * math.log((reused / mean + prior) / (offered + prior))
                for reused, offered in zip(self._reused, self._offered, strict=True)
            )
        kept = 0.5 ** (elapsed / (_MEMORY * self._capacity))
        self._offered = [kept * count for count in self._offered]
        self._reused, self._waited = [kept * count for count in self._reused], kept * self._waited
