"""Copies cached prefixes between replicas. Blocks that fail to arrive are computed instead."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, zip_longest
from typing import Protocol

from replica.kv_cache.connector import HANDOVER_SHARE, KVConnector, PeerCopy
from replica.logger import logger
from replica.protocol.block_hashes import BlockHash, CachedCounts, CachedPrefix, last_summary_depth

_CHUNK_BYTES = 16 << 20  # or one block, if that is larger
_MAX_CHUNKS_IN_FLIGHT = 8
_GRACE_S = 1.0  # a copy times out this long after computing its blocks would have finished
_CALL_TIMEOUT_S = 5.0  # for each call to a peer


class Peer(Protocol):
    """Another replica's cache. Given a different fingerprint, it returns and stores nothing."""

    async def hot_prefixes(self, fingerprint: str, max_blocks: int) -> list[CachedPrefix]: ...

    async def stored(self, hashes: Sequence[BlockHash]) -> CachedCounts: ...

    async def read(self, fingerprint: str, hashes: Sequence[BlockHash]) -> bytes: ...

    async def write(
        self, fingerprint: str, prefix: CachedPrefix, start: int, data: bytes
    ) -> int: ...


class PeerConnector:
    """Serves as a `Peer` to other replicas, and makes this one's copies from and to them."""

    def __init__(
        self, connector: KVConnector, fingerprint: str, submit: Callable[[], None]
    ) -> None:
        """`submit` makes the engine send its queued transfers to the worker."""
        self._pool, self._connector = connector.pool, connector
        self._fingerprint, self._submit = fingerprint, submit
        self._chunk_blocks = max(1, _CHUNK_BYTES // connector.block_bytes)
        self.count_stored: Callable[[Sequence[BlockHash]], Awaitable[int]] | None = None

    async def hot_prefixes(self, fingerprint: str, max_blocks: int) -> list[CachedPrefix]:
        return self._connector.hot_prefixes(max_blocks) if fingerprint == self._fingerprint else []

    async def stored(self, hashes: Sequence[BlockHash]) -> CachedCounts:
        pool = self._pool
        reusable = pool.resumable(hashes, matched := pool.match(hashes))
        on_host = sum(pool.tree[found].id >= pool.total for found in hashes[:reusable])
        return CachedCounts(reusable, on_host, matched - reusable if pool.lists_snapshots else 0)

    async def in_store(self, hashes: Sequence[BlockHash]) -> int:
        """Count the leading blocks that the KV store has now, for this replica's arithmetic."""
        return await self.count_stored(hashes) if self.count_stored else 0

    async def read(self, fingerprint: str, hashes: Sequence[BlockHash]) -> bytes:
        """The contents of the leading blocks that are cached."""
        data, size = b"", self._connector.block_bytes
        while fingerprint == self._fingerprint and len(data) < size * len(hashes):
            arrived: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
            self._connector.read(hashes[len(data) // size :], arrived.set_result)
            self._submit()
            if not (more := await asyncio.shield(arrived)):
                break
            data += more
        return data

    async def write(self, fingerprint: str, prefix: CachedPrefix, start: int, data: bytes) -> int:
        """Return how many blocks of the prefix are now stored."""
        if fingerprint != self._fingerprint:
            return 0
        num_cached = self._connector.write_from_peer(prefix, start, data)
        self._submit()
        return num_cached

    async def fetch(self, copy: PeerCopy, peer: Peer) -> None:
        """Make a planned copy, which a request is waiting for."""
        began, before = time.monotonic(), self._connector.copied_blocks
        shape, end = self._pool.shape, len(copy.hashes)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(copy.compute_s + _GRACE_S):
                    if shape.groups:
                        end = 0
                        with _suppress_peer_errors():
                            end = (await peer.stored(copy.hashes)).reusable
                    if end > copy.start:
                        await self._transfer(peer, self, CachedPrefix(copy.hashes[:end], 0))
        finally:
            wanted = shape.blocks_between(copy.start, end) if end > copy.start else 0
            blocks = min(self._connector.copied_blocks - before, wanted)
            self._connector.finish_copy(copy, blocks, time.monotonic() - began)
            self._submit()

    async def warm_up(self, peers: Sequence[Peer], timeout_s: float) -> None:
        """Copy in the peers' hottest prefixes, taking one from each peer in turn."""

        async def candidates_from(peer: Peer) -> list[tuple[Peer, CachedPrefix]]:
            room = int(HANDOVER_SHARE * self._pool.total)
            with _suppress_peer_errors():
                async with asyncio.timeout(_CALL_TIMEOUT_S):
                    prefixes = await peer.hot_prefixes(self._fingerprint, room)
                return [(peer, prefix) for prefix in prefixes]
            return []

        failed = set[int]()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                interleaved = chain(
                    *zip_longest(*await asyncio.gather(*map(candidates_from, peers)))
                )
                for peer, prefix in filter(None, interleaved):
                    if id(peer) in failed or not self._connector.has_room_to_warm(
                        self._pool.shape.chain(prefix.hashes)
                    ):
                        continue
                    if not await self._transfer(peer, self, prefix):
                        failed.add(id(peer))

    async def hand_over(
        self,
        targets: Mapping[str, Peer],
        cached_blocks: Callable[[Sequence[BlockHash]], Mapping[str, int]],
        timeout_s: float,
    ) -> None:
        """Before shutdown, spread over `targets` the hot prefixes that none of them has.

        `cached_blocks` gives how many of a prefix's leading blocks each replica has reported.
        """
        names, assigned = deque(targets), dict[BlockHash, str]()
        room = int(HANDOVER_SHARE * self._pool.total * len(targets))
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for prefix in self._connector.hot_prefixes(room):
                    reported, length = cached_blocks(prefix.hashes), len(prefix.hashes)
                    longest = max((reported.get(name, 0) for name in names), default=length)
                    if longest >= last_summary_depth(length):
                        continue
                    # Prefer a target that has over half of it. Otherwise go round-robin.
                    name = max(names, key=lambda name: 2 * reported.get(name, 0) > length)
                    names.rotate(-1)
                    name = assigned.get(prefix.hashes[length // 2], name)
                    assigned.update(dict.fromkeys(prefix.hashes, name))
                    if name not in names:  # it has failed since
                        continue
                    if not await self._transfer(self, targets[name], prefix):
                        names.remove(name)

    async def _transfer(self, source: Peer, target: Peer, prefix: CachedPrefix) -> bool:
        """Copy what the target lacks, in pipelined chunks. Return False if a peer has failed."""
        hashes, fingerprint = self._pool.shape.chain(prefix.hashes), self._fingerprint
        reads: deque[asyncio.Task[bytes]] = deque()
        try:
            with _suppress_peer_errors():
                async with asyncio.timeout(_CALL_TIMEOUT_S):
                    start = await target.write(fingerprint, prefix._replace(hashes=hashes), 0, b"")
                next_read = start
                while start < len(hashes):
                    while len(reads) < _MAX_CHUNKS_IN_FLIGHT and next_read < len(hashes):
                        wanted = hashes[next_read : next_read + self._chunk_blocks]
                        next_read += self._chunk_blocks
                        reads.append(asyncio.create_task(source.read(fingerprint, wanted)))
                    end = min(start + self._chunk_blocks, len(hashes))
                    async with asyncio.timeout(_CALL_TIMEOUT_S):
                        data = await reads.popleft()
                        so_far = CachedPrefix(hashes[:end], prefix.uses)
                        if await target.write(fingerprint, so_far, start, data) < end:
                            break
                    start = end
                return True
            return False
        finally:
            for task in reads:
                task.cancel()
                task.add_done_callback(lambda done: done.cancelled() or done.exception())


@contextmanager
def _suppress_peer_errors() -> Iterator[None]:
    """Log and swallow any error, since a peer can fail in every way that its transport can."""
    try:
        yield
    except Exception as error:
        logger.info(f"copy event=failed error={type(error).__name__}")
