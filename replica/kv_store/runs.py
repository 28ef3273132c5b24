"""Cuts a prefix into runs of blocks, one for each object. Every replica cuts it the same way."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from replica.protocol.block_hashes import HASH_BYTES, BlockHash

NO_PARENT = bytes(HASH_BYTES)  # of a prefix's first run
_MAX_RUN_BLOCKS = 16
_MAX_RUN_BYTES = 16 << 20  # or one block, if that is larger


class Run(NamedTuple):
    """The blocks `start` to `end` of a prefix."""

    start: int
    end: int
    parent: BlockHash  # of the block before it
    last: BlockHash

    @property
    def blocks(self) -> int:
        return self.end - self.start


def run_length(block_bytes: int) -> int:
    """The blocks in a whole run: a power of two."""
    fitting = max(1, min(_MAX_RUN_BLOCKS, _MAX_RUN_BYTES // block_bytes))
    return 1 << (fitting.bit_length() - 1)


def run_ending_at(hashes: Sequence[BlockHash], end: int, length: int) -> Run:
    start = (end - 1) // length * length
    return Run(start, end, hashes[start - 1] if start else NO_PARENT, hashes[end - 1])


def runs_of(hashes: Sequence[BlockHash], start: int, length: int) -> list[Run]:
    """The runs that hold a prefix's blocks from `start` on. Only the last may be partial."""
    ends = [*range(start - start % length + length, len(hashes), length), len(hashes)]
    return [run_ending_at(hashes, end, length) for end in ends if end > start]


def runs_holding(hashes: Sequence[BlockHash], block: int, length: int) -> list[Run]:
    """Every run, whole or partial, that could hold a block of a prefix. The longest is first."""
    last_end = min(len(hashes), block - block % length + length)
    return [run_ending_at(hashes, end, length) for end in range(last_end, block, -1)]


def latest_prefixes(runs: Iterable[Run], max_blocks: int) -> list[list[Run]]:
    """The prefixes that end at leaves, in the order of `runs`, up to `max_blocks` in all.

    A partial run is left out if a longer one has the same parent, as a session's next turn does.
    """
    by_last = {run.last: run for run in runs}
    longest = dict[BlockHash, int]()  # by parent
    for run in by_last.values():
        longest[run.parent] = max(run.end, longest.get(run.parent, 0))
    prefixes, taken = [], set[Run]()
    for leaf in by_last.values():
        if leaf.last in longest or (leaf.start and leaf.end < longest[leaf.parent]):
            continue
        prefix = [leaf]
        while (parent := by_last.get(prefix[-1].parent)) and parent.end == prefix[-1].start:
            prefix.append(parent)
        blocks = sum(run.blocks for run in prefix if run not in taken)
        if prefix[-1].start == 0 and blocks <= max_blocks:
            max_blocks -= blocks
            taken.update(prefix)
            prefixes.append(prefix[::-1])
    return prefixes
