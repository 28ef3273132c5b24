"""The engine's side of KV transfers between replicas. To it, block contents are opaque bytes."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from replica.engine.step_cost import StepCostModel
from replica.kv_cache.block_pool import BlockPool
from replica.kv_cache.blocks import Block, hashes_up_to
from replica.kv_cache.windows.pool import WindowPool
from replica.kv_store.pacing import Estimate
from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import BlockHash, CachedPrefix
from replica.protocol.costs import COPY_DELAY_S
from replica.protocol.requests import PrefixHolder

HANDOVER_SHARE = 0.5  # of a replica's device blocks, that a warm-up or a hand-over may fill
_RESERVED_SHARE = 0.05  # of the device's blocks, that a copy leaves for running sequences
_INITIAL_BYTES_PER_S = 5e9  # optimistic, since only making a copy measures it
_BACKOFF_S = 10.0  # before asking a peer again that has sent nothing


@dataclass(frozen=True, eq=False)
class PeerCopy:
    """A planned copy of a prefix from a peer."""

    replica: str
    hashes: Sequence[BlockHash]  # from the first block on
    start: int  # the first block that is missing here
    compute_s: float  # the prefill time that the copy should save


class KVConnector:
    """Decides when a copy beats recomputing, and reads and writes blocks in the pool."""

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
        enabled = spec.settings.enable_peer_copies
        self.assume_copy_speed(
            block_bytes / self._block_size / _INITIAL_BYTES_PER_S if enabled else math.inf
        )
        self.copied_blocks = 0  # blocks that came from peers
        self._read_callbacks: deque[Callable[[bytes], None]] = deque()

    def assume_copy_speed(self, copy_s_per_token: float) -> None:
        """Set the initial estimate of the time to copy one token's KV."""
        self._token_s = Estimate(copy_s_per_token, self._clock)

    @property
    def copy_s_per_token(self) -> float:
        """The estimated time to copy one token's KV."""
        return self._token_s.value

    def plan_copy(
        self,
        holder: PrefixHolder,
        hashes: Sequence[BlockHash],
        local_blocks: int,
        cost: StepCostModel,
    ) -> PeerCopy | None:
        """Plan to copy the blocks past `local_blocks`, if that is quicker than computing them.

        `local_blocks` counts the leading blocks that are cached here or soon will be. The missing
        blocks are marked as pending, so that requests wait for them.
        """
        start, end = self.pool.resumable(hashes), min(holder.blocks, len(hashes))
        size, shape = self._block_size, self.pool.shape
        if (
            end <= local_blocks
            or hashes[start] in self._pending_blocks
            or holder.replica in self._peers_in_backoff()
        ):
            return None
        compute_s = (
            cost.work(local_blocks * size, (end - local_blocks) * size) * cost.prefill_s_per_token
        )
        if (
            compute_s
            <= COPY_DELAY_S + shape.blocks_between(start, end) * size * self.copy_s_per_token
        ):
            return None
        # With windows, the holder may be able to resume only a little past what it has reported.
        copy = PeerCopy(holder.replica, hashes if shape.groups else hashes[:end], start, compute_s)
        for block_hash in hashes[start:end]:
            self._pending_blocks.setdefault(block_hash, copy)
        return copy

    def finish_copy(self, copy: PeerCopy, blocks: int, seconds: float) -> None:
        """Record how a copy went. Blocks that did not arrive are left to be computed."""
        for block_hash in copy.hashes[copy.start :]:
            if self._pending_blocks.get(block_hash) is copy:
                del self._pending_blocks[block_hash]
        if blocks:
            self._token_s.observe(
                max(seconds - COPY_DELAY_S, seconds / 2) / (blocks * self._block_size)
            )
        elif seconds > copy.compute_s:
            self._failed_at[copy.replica] = self._clock()

    def _peers_in_backoff(self) -> dict[str, float]:
        """The peers that failed recently, each with when."""
        since = self._clock() - _BACKOFF_S
        self._failed_at = {name: at for name, at in self._failed_at.items() if at > since}
        return self._failed_at

    def read(self, hashes: Sequence[BlockHash], callback: Callable[[bytes], None]) -> None:
        """Call `callback` with the contents of the leading blocks that are cached in one tier."""
        pool = self.pool
        ids = pool.ids_of(hashes)
        if not ids:
            return callback(b"")
        on_device = ids[0] < pool.total
        pool.transfers.read([*takewhile(lambda n: (n < pool.total) == on_device, ids)])
        self._read_callbacks.append(callback)

    def finish_reads(self, contents: Sequence[bytes]) -> None:
        """Pass the contents that a step has read to their callbacks, in order."""
        for data in contents:
            self._read_callbacks.popleft()(data)

    def write_from_peer(self, prefix: CachedPrefix, start: int, data: bytes) -> int:
        """As `write`, and count the new blocks as copied."""
        before = self.pool.match_chain(prefix.hashes, start)
        num_cached = self.write(prefix, start, data)
        self.copied_blocks += max(0, num_cached - before)
        return num_cached

    def write(self, prefix: CachedPrefix, start: int, data: bytes | memoryview) -> int:
        """Cache the blocks of a chain from `start` on. Return how many of it are now cached."""
        pool, hashes, size = self.pool, prefix.hashes, self.block_bytes
        num_cached, end = pool.match_chain(hashes, start), start + len(data) // size
        if len(data) % size or not start <= num_cached < end <= len(hashes):
            return num_cached
        length = pool.shape.prefix_length(hashes)  # window blocks follow
        found, last = hashes[: min(num_cached, length)], min(end, length)
        needed = pool.count_unreferenced(found) + end - num_cached
        if end > length:
            needed += pool.shape.blocks_between(length, length)
        if needed > pool.available - _RESERVED_SHARE * pool.total:
            return num_cached
        blocks, data = pool.acquire(found), data[(num_cached - start) * size :]
        account = pool.shares.for_copy() if pool.shares else None
        new = [pool.allocate(account) for _ in range(num_cached, last)]
        if new:
            pool.transfers.write([block.id for block in new], data[: len(new) * size])
        for block, block_hash in zip(new, hashes[num_cached:last], strict=True):
            block.uses = prefix.uses
            blocks.append(pool.cache_block(block, block_hash, blocks[-1] if blocks else None))
        if isinstance(pool, WindowPool) and end > length:
            ids = pool.add_window_blocks(hashes[max(num_cached, length) : end], blocks)
            for index, block_id in enumerate(ids, len(new)):
                if block_id >= 0:
                    pool.transfers.write([block_id], data[index * size : (index + 1) * size])
        pool.eviction.on_free(new, last, is_agent_turn=False)
        pool.free(blocks)
        return end

    def has_room_to_warm(self, chain: Sequence[BlockHash], length: int = 0) -> bool:
        """Whether a warm-up may bring a chain, of which only the start may be known yet."""
        pool = self.pool
        missing = (length or len(chain)) - pool.match_chain(chain)
        return pool.total - pool.num_free + pool.on_host + missing <= HANDOVER_SHARE * pool.total

    def hot_prefixes(self, max_blocks: int) -> list[CachedPrefix]:
        """Reused prefixes, the likeliest to be hit again first, up to `max_blocks` in all."""
        pool = self.pool
        reused = [b for b in pool.tree.values() if b.uses or b.hash in pool.pinned]
        inner = {
            block.parent
            for block in reused
            if block.parent and _continues_parent(block, block.parent)
        }
        newest = max((block.last_used for block in reused), default=0)

        def score(block: Block) -> float:
            age = (
                0
                if block.ref_count
                else (newest - block.last_used) / (pool.total + pool.host_total)
            )
            return math.inf if block.hash in pool.pinned else math.log(block.uses) - age

        prefixes = []
        for leaf in sorted((b for b in reused if b not in inner), key=score, reverse=True):
            if pool.shape.chain_length(leaf.depth) <= max_blocks:
                hashes = hashes_up_to(leaf, leaf.depth)
                if length := pool.resumable(hashes, leaf.depth):
                    max_blocks -= pool.shape.chain_length(length)
                    prefixes.append(CachedPrefix(hashes[:length], leaf.uses))
        return prefixes


def _continues_parent(block: Block, parent: Block) -> bool:
    """Whether most of the parent's uses go on to `block`, so that no hot prefix ends between."""
    return 2 * block.uses > parent.uses or not parent.uses
