"""Counts the memory of the agents' sessions that are between two turns, waiting for a tool."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from replica.protocol.block_hashes import BlockHash, summary_keys

LIVE_S = 40.0  # after a tool call. Five in six of the recorded results came sooner.


class _Session(NamedTuple):
    expires_at: float
    spans: dict[int, int]  # blocks, by the summary key that ends them. The rest are under ~key.
    last_block: BlockHash


class LiveSessions:
    """A session is known by its last prompt's last summary key, which its next prompt has too.

    Blocks that sessions share count once, and count whether they are still cached or not.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.num_blocks = 0
        self._clock = clock
        self._sessions: OrderedDict[int, _Session] = OrderedDict()  # the first to expire first
        self._holders = Counter[int]()  # sessions, by summary key

    def __len__(self) -> int:
        return len(self._sessions)

    def add(self, hashes: Sequence[BlockHash], prompt_blocks: int) -> None:
        """A turn that may have called a tool has ended, and left these blocks cached."""
        # Not the last block: the next turn may not repeat the template's opening of the answer.
        if not (depths := summary_keys(hashes[: max(0, prompt_blocks - 1)])):
            return
        key, depth = next(reversed(depths.items()))
        self.end([key])
        sizes = (end - start for start, end in pairwise([0, *depths.values()]))
        spans = dict(zip(depths, sizes, strict=True)) | {~key: len(hashes) - depth}
        self.num_blocks += sum(size for span, size in spans.items() if span not in self._holders)
        self._holders.update(spans.keys())
        self._sessions[key] = _Session(self._clock() + LIVE_S, spans, hashes[-1])

    def end(self, keys: Iterable[int]) -> list[BlockHash]:
        """Forget the sessions that a prompt with these summary keys is part of, or continues.

        Return the last block of each.
        """
        return [self._remove(key) for key in keys if key in self._sessions]

    def expire(self) -> bool:
        """Forget those whose tool has taken too long. Return whether there were any."""
        sessions, before, now = self._sessions, len(self._sessions), self._clock()
        while sessions and sessions[key := next(iter(sessions))].expires_at <= now:
            self._remove(key)
        return len(sessions) < before

    def _remove(self, session_key: int) -> BlockHash:
        session, holders = self._sessions.pop(session_key), self._holders
        for key, size in session.spans.items():
            holders[key] -= 1
            if not holders[key]:
                del holders[key]
                self.num_blocks -= size
        return session.last_block
