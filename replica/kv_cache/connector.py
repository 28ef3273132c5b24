"""Blocks on their way to and from other replicas. To the engine their contents are opaque bytes."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from replica.engine.step_cost import StepCostModel
from replica.kv_cache.block_pool import BlockPool
from replica.kv_cache.blocks import Block
from replica.kv_cache.eviction import PrefixMatch
from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import BlockHash, CachedPrefix
from replica.protocol.costs import COPY_DELAY_S
from replica.protocol.requests import PrefixHolder

HANDOVER_SHARE = 0.5  # of a replica's device, that others' prefixes may fill unasked
_SPARE_SHARE = 0.05  # of the device's blocks, that a copy leaves to running sequences
_BYTES_PER_S = 5e9  # until it is measured; hopeful, since only a copy measures it
_LEARNING, _MAX_SURPRISE = 0.3, 8  # the most times the estimate that one copy counts for
_MEMORY_S = 120.0  # or one slow spell would be the last that is ever measured
_SHUNNED_S = 10.0  # a peer that has given nothing


@dataclass(frozen=True, eq=False)
class PeerCopy:
    replica: str
    hashes: Sequence[BlockHash]  # from the root
    start: int  # the first that is missing
    compute_s: float  # that it should save


class KVConnector:
    def __init__(
        self,
        pool: BlockPool,
        pending_blocks: dict[BlockHash, object],
        spec: ModelSpec,
        block_bytes: int,
        clock: Callable[[], float],
    ) -> None:
        self.pool, self._pending_blocks, self.block_bytes = pool, pending_blocks, block_bytes
        self._block_size = spec.settings.block_size
        self._clock, self._failed_at = clock, dict[str, float]()
        copies = spec.settings.enable_peer_copies
        self.assume_copy_speed(
            block_bytes / self._block_size / _BYTES_PER_S if copies else math.inf
        )
        self.copied_blocks = 0  # blocks that came from peers
        self._readers: deque[Callable[[bytes], None]] = deque()

    def assume_copy_speed(self, token_s: float) -> None:
        """The time to copy a token, until it is measured."""
        self._guess_s, self._excess_s, self._measured_at = token_s, 0.0, self._clock()

    @property
    def token_s(self) -> float:
        age_s = self._clock() - self._measured_at
        return self._guess_s + self._excess_s * math.exp(-max(0.0, age_s) / _MEMORY_S)

    def plan_copy(
        self, holder: PrefixHolder, hashes: Sequence[BlockHash], expected: int, cost: StepCostModel
    ) -> PeerCopy | None:
        """Claim the blocks past `expected` if copying them is cheaper than computing them."""
        start, end = self.pool.match(hashes), min(holder.blocks, len(hashes))
        size = self._block_size
        if (
            end <= expected
            or hashes[start] in self._pending_blocks
            or holder.replica in self._shunned()
        ):
            return None
        compute_s = cost.work(expected * size, (end - expected) * size) * cost.token_s
        if compute_s <= COPY_DELAY_S + (end - start) * size * self.token_s:
            return None
        copy = PeerCopy(holder.replica, hashes[:end], start, compute_s)
        for block_hash in hashes[start:end]:
            self._pending_blocks.setdefault(block_hash, copy)
        return copy

    def finish_copy(self, copy: PeerCopy, blocks: int, seconds: float) -> None:
        """Whatever has not come of it is left to be computed."""
        for block_hash in copy.hashes[copy.start :]:
            if self._pending_blocks.get(block_hash) is copy:
                del self._pending_blocks[block_hash]
        if blocks:
            took_s = max(seconds - COPY_DELAY_S, seconds / 2) / (blocks * self._block_size)
            took_s, old_s = min(took_s, _MAX_SURPRISE * self.token_s), self.token_s
            self._excess_s = old_s + _LEARNING * (took_s - old_s) - self._guess_s
            self._measured_at = self._clock()
        elif seconds > copy.compute_s:
            self._failed_at[copy.replica] = self._clock()

    def _shunned(self) -> dict[str, float]:
        since = self._clock() - _SHUNNED_S
        self._failed_at = {name: at for name, at in self._failed_at.items() if at > since}
        return self._failed_at

    def read(self, hashes: Sequence[BlockHash], reader: Callable[[bytes], None]) -> None:
        """Give `reader` the first of these blocks, as far as they are stored in one tier."""
        pool = self.pool
        ids = [pool.tree[block_hash].id for block_hash in hashes[: pool.match(hashes)]]
        if not ids:
            return reader(b"")
        pool.transfers.read([*takewhile(lambda n: (n < pool.total) == (ids[0] < pool.total), ids)])
        self._readers.append(reader)

    def finish_reads(self, contents: Sequence[bytes]) -> None:
        """What a step has read."""
        for data in contents:
            self._readers.popleft()(data)

    def write(self, prefix: CachedPrefix, start: int, data: bytes) -> int:
        """Store the blocks of `prefix` from `start` on. Return how many it now has in all."""
        pool, (hashes, uses), size = self.pool, prefix, self.block_bytes
        have, end = pool.match(hashes, start), start + len(data) // size
        if len(data) % size or not start <= have < end <= len(hashes):
            return have
        needed = pool.count_unreferenced(hashes[:have]) + end - have
        if needed > pool.available - _SPARE_SHARE * pool.total:
            return have
        blocks = pool.acquire(hashes[:have])
        new = [pool.allocate() for _ in range(end - have)]
        pool.transfers.write([block.id for block in new], data[(have - start) * size :])
        for block, block_hash in zip(new, hashes[have:end], strict=True):
            block.uses = uses
            blocks.append(pool.cache_block(block, block_hash, blocks[-1] if blocks else None))
        pool.eviction.on_free(new, PrefixMatch(), len(new))
        pool.free(blocks)
        self.copied_blocks += len(new)
        return end

    def hot_prefixes(self, max_blocks: int) -> list[CachedPrefix]:
        """The prefixes that have been reused, likeliest first, up to `max_blocks` in all."""
        pool = self.pool
        reused = [b for b in pool.tree.values() if b.uses or b.hash in pool.pinned]
        inner = {block.parent for block in reused if block.parent and _alike(block, block.parent)}
        newest = max((block.last_used for block in reused), default=0)

        def worth(block: Block) -> float:
            age = 0 if block.refs else (newest - block.last_used) / (pool.total + pool.host_total)
            return math.inf if block.hash in pool.pinned else math.log(block.uses) - age

        prefixes = []
        for tip in sorted((b for b in reused if b not in inner), key=worth, reverse=True):
            if tip.depth <= max_blocks:
                max_blocks -= tip.depth
                prefixes.append(CachedPrefix(_chain(tip), tip.uses))
        return prefixes


def _alike(block: Block, parent: Block) -> bool:
    """Whether a prefix goes on through `block`, and its parent is no prefix of its own."""
    return 2 * block.uses > parent.uses or not parent.uses


def _chain(tip: Block) -> list[BlockHash]:
    blocks = [tip]
    while parent := blocks[-1].parent:
        blocks.append(parent)
    return [block.hash or b"" for block in reversed(blocks)]
