"""All replicas' summaries as one sorted array, so that a prompt is looked up once for the fleet."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replica.protocol.block_hashes import HASH_BYTES, BlockHash, summary_keys
from replica.protocol.stats import EngineStats

# An entry is a summary key whose low bits are replaced by its owner: 3 * replica + tier.
_OWNER_MASK = np.uint64(0xFFFF)


class PrefixHits(NamedTuple):
    """A prompt's prefix hit on each replica."""

    summary_keys: dict[int, int]  # the prompt's, each with its depth
    blocks: list[int]  # in either tier
    device_blocks: list[int]
    store_blocks: int  # in the KV store, as far as any replica knows


class PrefixIndex:
    def __init__(self, replicas: Sequence[EngineStats]) -> None:
        summaries = [
            summary
            for r in replicas
            for summary in (r.summary, r.host_summary, r.store.summary if r.store else b"")
        ]
        owners = np.repeat(
            np.arange(len(summaries), dtype=np.uint64), [len(s) // 8 for s in summaries]
        )
        self._entries = np.frombuffer(b"".join(summaries), "<u8") & ~_OWNER_MASK | owners
        self._entries.sort(kind="stable")  # fast here: it merges runs that are already sorted
        self._num_replicas = len(replicas)
        self._lists_snapshots = any(replica.lists_snapshots for replica in replicas)
        self._last: PrefixHits | None = None
        self._last_hashes: Sequence[BlockHash] = ()

    @property
    def used(self) -> bool:
        return self._last is not None

    def find(self, hashes: Sequence[BlockHash]) -> PrefixHits:
        """The last result is cached: a request is looked up for its holder, and then to route."""
        if self._last is None or self._last_hashes is not hashes:
            self._last = self._search(hashes)
            self._last_hashes = hashes
        return self._last

    def _search(self, hashes: Sequence[BlockHash]) -> PrefixHits:
        listed, entries = summary_keys(hashes), self._entries
        if self._lists_snapshots:  # which may be at any depth
            keys = np.frombuffer(b"".join(hashes), "<u8")[:: HASH_BYTES // 8]
            depths = np.arange(1, len(keys) + 1)
        else:
            keys, depths = np.fromiter(listed, np.uint64), np.fromiter(listed.values(), np.int64)
        first = entries.searchsorted(keys & ~_OWNER_MASK)
        counts = entries.searchsorted(keys | _OWNER_MASK, "right") - first
        positions = np.arange(counts.sum()) + np.repeat(first - np.cumsum(counts) + counts, counts)
        deepest = np.zeros(3 * self._num_replicas, np.int64)
        owners = (entries[positions] & _OWNER_MASK).astype(np.intp)
        # For a repeated owner the last write wins, and it is the deepest.
        deepest[owners] = np.repeat(depths, counts)
        device_blocks, host_blocks = deepest[::3], deepest[1::3]
        return PrefixHits(
            summary_keys=listed,
            blocks=np.maximum(device_blocks, host_blocks).tolist(),
            device_blocks=device_blocks.tolist(),
            store_blocks=int(deepest[2::3].max(initial=0)),
        )
