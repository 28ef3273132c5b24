"""Counts the memory that agents' sessions need besides that of their running turns."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from replica.protocol.block_hashes import BlockHash, summary_keys
from replica.protocol.requests import NO_TENANT, HeldRequests, TenantShare

LIVE_S = 40.0  # after a tool call. Seven in eight of the recorded results came sooner.
_HELD_S = 5.0  # for which a gateway's count holds, if it sends no other


class _Session(NamedTuple):
    expires_at: float
    spans: dict[int | BlockHash, int]  # its blocks, by the summary key or the hash that ends them
    last_block: BlockHash
    tenant: TenantShare


class LiveSessions:
    """A session is live while it waits for a tool's result. It is known by a block near the end
    of its last prompt, which its next prompt has too.

    Blocks that sessions share count once, and count whether they are still cached or not.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.num_blocks = 0
        self.blocks_by_tenant = Counter[TenantShare]()  # shared ones count for each session
        self._clock = clock
        self._sessions = OrderedDict[BlockHash, _Session]()  # the first to expire is first
        self._holders = Counter[int | BlockHash]()  # sessions, by span
        self._held: dict[str, tuple[float, HeldRequests]] = {}  # by gateway, with when it expires

    def __len__(self) -> int:
        return len(self._sessions)

    def add(
        self, hashes: Sequence[BlockHash], prompt_blocks: int, tenant: TenantShare = NO_TENANT
    ) -> None:
        """A turn that may have called a tool has ended, and left these blocks cached."""
        # Not the last block: the next turn may not repeat the template's opening of the answer.
        if not (depths := summary_keys(hashes[: max(0, prompt_blocks - 1)])):
            return
        self.end([key := hashes[prompt_blocks - 2]])
        sizes = (end - start for start, end in pairwise([0, *depths.values(), len(hashes)]))
        spans: dict[int | BlockHash, int] = dict(zip([*depths, key], sizes, strict=True))
        self.num_blocks += sum(size for span, size in spans.items() if span not in self._holders)
        self._holders.update(spans.keys())
        self._sessions[key] = _Session(self._clock() + LIVE_S, spans, hashes[-1], tenant)
        self.blocks_by_tenant[tenant] += sum(spans.values())

    def end(self, hashes: Iterable[BlockHash]) -> list[BlockHash]:
        """Forget the sessions that a prompt repeats or continues. Return each one's last block."""
        sessions = self._sessions
        return [*map(self._remove, filter(sessions.__contains__, hashes))] if sessions else []

    def expire(self) -> bool:
        """Forget those whose tool has taken too long. Return whether there were any."""
        sessions, before, now = self._sessions, len(self._sessions), self._clock()
        while sessions and sessions[key := next(iter(sessions))].expires_at <= now:
            self._remove(key)
        return len(sessions) < before

    def set_held(self, gateway: str, held: HeldRequests) -> None:
        """Take this replica's share of the requests that a gateway holds for lack of room."""
        self._held.pop(gateway, None)
        if held.requests:
            self._held[gateway] = self._clock() + _HELD_S, held

    def held(self) -> HeldRequests:
        self._held = {name: kept for name, kept in self._held.items() if kept[0] > self._clock()}
        shares = [held for _, held in self._held.values()]
        return HeldRequests(
            sum(held.requests for held in shares), sum(held.blocks for held in shares)
        )

    def _remove(self, key: BlockHash) -> BlockHash:
        session, holders = self._sessions.pop(key), self._holders
        for span, size in session.spans.items():
            holders[span] -= 1
            if not holders[span]:
                del holders[span]
                self.num_blocks -= size
        self.blocks_by_tenant -= Counter({session.tenant: sum(session.spans.values())})
        return session.last_block
