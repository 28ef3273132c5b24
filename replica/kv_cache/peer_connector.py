"""Copies cached prefixes between replicas. Whatever fails to come is computed instead."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, zip_longest
from typing import Protocol

from replica.kv_cache.connector import HANDOVER_SHARE, KVConnector, PeerCopy
from replica.logger import logger
from replica.protocol.block_hashes import BlockHash, CachedPrefix, last_summary_depth

_PIECE_BYTES = 16 << 20  # or else one block
_PIECES_IN_FLIGHT = 8
_GRACE_S = 1.0  # that a copy may take beyond the time to compute its blocks
_CALL_S = 5.0  # for a peer to answer a call in a warm-up or a hand-over


class Peer(Protocol):
    """A peer with another fingerprint has nothing, and takes nothing."""

    async def hot_prefixes(self, fingerprint: str, max_blocks: int) -> list[CachedPrefix]: ...

    async def read(self, fingerprint: str, hashes: Sequence[BlockHash]) -> bytes: ...

    async def write(
        self, fingerprint: str, prefix: CachedPrefix, start: int, data: bytes
    ) -> int: ...


class PeerConnector:
    """It is the `Peer` of other replicas, and makes this one's copies from and to them."""

    def __init__(
        self, connector: KVConnector, fingerprint: str, submit: Callable[[], None]
    ) -> None:
        """`submit` sends the worker whatever the engine has for it."""
        self._pool, self._connector = connector.pool, connector
        self._fingerprint, self._submit = fingerprint, submit
        self._piece = max(1, _PIECE_BYTES // connector.block_bytes)

    async def hot_prefixes(self, fingerprint: str, max_blocks: int) -> list[CachedPrefix]:
        return self._connector.hot_prefixes(max_blocks) if fingerprint == self._fingerprint else []

    async def stored(self, hashes: Sequence[BlockHash]) -> tuple[int, int]:
        """How many leading blocks there are, and how many of those are on the host."""
        blocks = [self._pool.tree[found] for found in hashes[: self._pool.match(hashes)]]
        return len(blocks), sum(block.id >= self._pool.total for block in blocks)

    async def read(self, fingerprint: str, hashes: Sequence[BlockHash]) -> bytes:
        """The contents of the first of these blocks, as far as they are stored."""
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
        have = self._connector.write(prefix, start, data)
        self._submit()
        return have

    async def fetch(self, copy: PeerCopy, peer: Peer) -> None:
        """Make a copy that a request waits for."""
        began, before = time.monotonic(), self._connector.copied_blocks
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(copy.compute_s + _GRACE_S):
                    await self._relay(peer, self, CachedPrefix(copy.hashes, 0), copy.start)
        finally:
            blocks = min(self._connector.copied_blocks - before, len(copy.hashes) - copy.start)
            self._connector.finish_copy(copy, blocks, time.monotonic() - began)
            self._submit()

    async def warm_up(self, peers: Sequence[Peer], limit_s: float) -> None:
        """Take the best prefixes of each peer in turn."""

        async def offers(peer: Peer) -> list[tuple[Peer, CachedPrefix]]:
            room = int(HANDOVER_SHARE * self._pool.total)
            with _tolerated():
                offered = await asyncio.wait_for(
                    peer.hot_prefixes(self._fingerprint, room), _CALL_S
                )
                return [(peer, prefix) for prefix in offered]
            return []

        failed = set[int]()
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                turns = chain(*zip_longest(*await asyncio.gather(*map(offers, peers))))
                for peer, prefix in filter(None, turns):
                    have = self._pool.match(prefix.hashes)
                    after = len(self._pool.tree) + len(prefix.hashes) - have
                    if id(peer) in failed or after > HANDOVER_SHARE * self._pool.total:
                        continue
                    if not await self._relay(peer, self, prefix, have):
                        failed.add(id(peer))

    async def hand_over(
        self,
        heirs: Mapping[str, Peer],
        holds: Callable[[Sequence[BlockHash]], Mapping[str, int]],
        limit_s: float,
    ) -> None:
        """Give the heirs, in turn, the best prefixes that none has. `holds` says what each has."""
        names, given = deque(heirs), dict[BlockHash, str]()
        room = int(HANDOVER_SHARE * self._pool.total * len(heirs))
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                for prefix in self._connector.hot_prefixes(room):
                    reported, length = holds(prefix.hashes), len(prefix.hashes)
                    most = max((reported.get(name, 0) for name in names), default=length)
                    if most >= last_summary_depth(length):
                        continue
                    # One that has most of it already, or else the next in turn.
                    name = max(names, key=lambda name: 2 * reported.get(name, 0) > length)
                    names.rotate(-1)
                    name = given.get(prefix.hashes[length // 2], name)
                    given.update(dict.fromkeys(prefix.hashes, name))
                    if name in names and not await self._relay(self, heirs[name], prefix, None):
                        names.remove(name)

    async def _relay(
        self, source: Peer, target: Peer, prefix: CachedPrefix, start: int | None
    ) -> bool:
        """Copy from `start`, or from what the target has. Return False if a peer has failed."""
        (hashes, uses), fingerprint = prefix, self._fingerprint
        pieces: deque[asyncio.Task[bytes]] = deque()
        try:
            with _tolerated():
                if start is None:
                    start = await asyncio.wait_for(
                        target.write(fingerprint, prefix, 0, b""), _CALL_S
                    )
                ahead = start
                while start < len(hashes):
                    while len(pieces) < _PIECES_IN_FLIGHT and ahead < len(hashes):
                        wanted, ahead = hashes[ahead : ahead + self._piece], ahead + self._piece
                        pieces.append(asyncio.create_task(source.read(fingerprint, wanted)))
                    end = min(start + self._piece, len(hashes))
                    async with asyncio.timeout(_CALL_S):
                        data = await pieces.popleft()
                        piece_of = CachedPrefix(hashes[:end], uses)
                        if await target.write(fingerprint, piece_of, start, data) < end:
                            break
                    start = end
                return True
            return False
        finally:
            for piece in pieces:
                piece.cancel()
                piece.add_done_callback(lambda task: task.cancelled() or task.exception())


@contextmanager
def _tolerated() -> Iterator[None]:
    """A peer may fail in any of the ways that its transport has."""
    try:
        yield
    except Exception as error:
        logger.info(f"copy event=failed error={type(error).__name__}")
