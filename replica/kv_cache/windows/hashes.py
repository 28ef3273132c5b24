"""Names window blocks, so that they travel between caches as further blocks of their prefix.

The chain that lets another cache resume after a prefix is the prefix's hashes, and then a hash for
each window block that it needs. That is its block's hash with the last two bytes changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

from replica.protocol.block_hashes import BlockHash


class WindowShape(NamedTuple):
    groups: int = 0  # KV groups with a window. A model with none has chains that are just prefixes.
    blocks: int = 0  # that a window spans

    def needed_at(self, end: int) -> range:
        """The blocks whose window blocks a sequence needs, to resume after `end` blocks."""
        return range(max(0, end - self.blocks), end)

    def chain_length(self, end: int) -> int:
        return self.blocks_between(0, end)

    def blocks_between(self, start: int, end: int) -> int:
        """The most blocks that a cache with the first `start` needs, to resume after `end`."""
        return end - start + self.groups * min(end, self.blocks)

    def chain(self, prefix: Sequence[BlockHash]) -> Sequence[BlockHash]:
        return [*Chain(self, prefix, len(prefix))] if self.groups else prefix

    def prefix_length(self, chain: Sequence[BlockHash]) -> int:
        """How many of a chain's hashes, which may be cut short, are the prefix's own."""
        seen = set[bytes]()
        for index, key in enumerate(map(owner_key, chain if self.groups else ())):
            if key in seen:
                return index
            seen.add(key)
        return len(chain)


@dataclass
class Chain(Sequence[BlockHash]):
    """The chain of `hashes[:end]`, computed as it is read."""

    shape: WindowShape
    hashes: Sequence[BlockHash]
    end: int

    def __len__(self) -> int:
        return self.shape.chain_length(self.end)

    @overload
    def __getitem__(self, index: int) -> BlockHash: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[BlockHash]: ...
    def __getitem__(self, index: int | slice) -> BlockHash | Sequence[BlockHash]:
        if isinstance(index, slice):
            return [self[n] for n in range(len(self))[index]]
        if (index := range(len(self))[index]) < self.end:
            return self.hashes[index]
        offset, group = divmod(index - self.end, self.shape.groups)
        owner = self.hashes[self.shape.needed_at(self.end)[offset]]
        return owner_key(owner) + (_suffix(owner) ^ (1 + group)).to_bytes(2)


def owner_key(block_hash: BlockHash) -> bytes:
    """What a block's hash and those of its window blocks have in common."""
    return block_hash[:-2]


def group_of(window_hash: BlockHash, owner: BlockHash) -> int:
    return (_suffix(window_hash) ^ _suffix(owner)) - 1


def _suffix(block_hash: BlockHash) -> int:
    return int.from_bytes(block_hash[-2:])
