"""Chooses whether a tier evicts a snapshot or a leaf block."""

import math
from collections.abc import Callable
from enum import IntEnum
from heapq import nsmallest
from typing import NamedTuple

from replica.kv_cache.blocks import WindowBlocks

_RANKED_SHARE = 1 / 16  # of a tier's snapshots, that one ranking picks to be evicted next


class Protection(IntEnum):
    """All that has less is evicted first."""

    NONE = 0
    WANTED = 1  # by an accepted request
    RETAINED = 2
    WITHIN_SHARE = 3  # of its tenant, while another tenant holds more
    PINNED = 4


class Value(NamedTuple):
    """What evicting a snapshot or a leaf would lose, for each block that it frees."""

    protection: Protection
    work_rate: float  # expected, in a unit of the eviction policy's time
    work: float = 0.0  # at a hit


class Ranking:
    """Values change with time, and valuing every snapshot is slow, so it does that only seldom."""

    def __init__(
        self,
        idle: Callable[[], list[WindowBlocks]],
        is_idle: Callable[[WindowBlocks], bool],
        value: Callable[[WindowBlocks], Value],
        state_blocks: int,
    ) -> None:
        self._idle, self._is_idle, self._value = idle, is_idle, value
        self._state_blocks = state_blocks
        self._cheapest: list[WindowBlocks] = []  # at the last ranking, with the cheapest last
        self._leaves_first = 0  # blocks to evict before snapshots are compared with them again

    def choose(self, leaf: Value | None) -> tuple[WindowBlocks | None, Protection]:
        """The snapshot to evict, or None for the tier's lowest leaf, and its protection."""
        if leaf and self._leaves_first and not leaf.protection:
            self._leaves_first -= 1
            return None, leaf.protection
        snapshot = self._pop_cheapest()
        if snapshot and (value := self._value(snapshot)) < (leaf or (math.inf,)):
            return snapshot, value.protection
        assert leaf
        self._leaves_first = self._state_blocks - 1
        return None, leaf.protection

    def _pop_cheapest(self) -> WindowBlocks | None:
        while self._cheapest:
            snapshot = self._cheapest.pop()
            # One that is protected may go only after a look at those that have come since.
            if self._is_idle(snapshot) and not self._value(snapshot).protection:
                return snapshot
        idle = self._idle()
        self._cheapest = nsmallest(math.ceil(_RANKED_SHARE * len(idle)), idle, self._value)[::-1]
        return self._cheapest.pop() if idle else None
