"""All replicas' summaries as one sorted array, so that a prompt is looked up once for the fleet."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replica.protocol.block_hashes import BlockHash, summary_keys
from replica.protocol.stats import EngineStats

_OWNER = np.uint64(0xFFFF)  # a key's low bits give way to 2 * replica + tier


class Found(NamedTuple):
    summary_keys: dict[int, int]
    blocks: list[int]  # for each replica, in any tier
    on_device: list[int]


class Index:
    def __init__(self, replicas: Sequence[EngineStats]) -> None:
        summaries = [summary for r in replicas for summary in (r.summary, r.host_summary)]
        owners = np.repeat(
            np.arange(len(summaries), dtype=np.uint64), [len(s) // 8 for s in summaries]
        )
        self._entries = np.frombuffer(b"".join(summaries), "<u8") & ~_OWNER | owners
        self._entries.sort(kind="stable")  # which merges runs that are sorted already
        self._replicas = len(replicas)
        self._last: tuple[Sequence[BlockHash], Found] | None = None

    @property
    def used(self) -> bool:
        return self._last is not None

    def find(self, hashes: Sequence[BlockHash]) -> Found:
        """A request is looked up for its holder and then for its route, so the last is kept."""
        if self._last is None or self._last[0] is not hashes:
            self._last = hashes, self._search(summary_keys(hashes))
        return self._last[1]

    def _search(self, depths: dict[int, int]) -> Found:
        keys, entries = np.fromiter(depths, np.uint64), self._entries
        first = entries.searchsorted(keys & ~_OWNER)
        counts = entries.searchsorted(keys | _OWNER, "right") - first
        places = np.arange(counts.sum()) + np.repeat(first - np.cumsum(counts) + counts, counts)
        deepest = np.zeros(2 * self._replicas, np.int64)
        found = np.repeat(np.fromiter(depths.values(), np.int64), counts)
        deepest[(entries[places] & _OWNER).astype(np.intp)] = found  # the last, and deepest, stays
        return Found(
            depths, np.maximum(deepest[::2], deepest[1::2]).tolist(), deepest[::2].tolist()
        )
