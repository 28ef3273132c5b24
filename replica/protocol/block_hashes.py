"""Block hashes, and the summary keys by which a replica tells routers what it has cached.

A block's hash covers its parent's, so equal hashes mean equal prefixes, on any replica.
"""

import hashlib
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from replica.protocol.token_ids import token_ids

BlockHash: TypeAlias = bytes
HASH_BYTES = 16

# A summary lists a chain's first 32 blocks, and then 16 for each doubling of the depth.
_SUMMARY_DEPTHS = [*range(1, 32), *(n << shift for shift in range(1, 20) for n in range(16, 32))]


class CachedPrefix(NamedTuple):
    hashes: Sequence[BlockHash]  # from the first block on
    uses: int  # requests that have reused it


class CachedCounts(NamedTuple):
    """Of a prompt's leading blocks, on one replica."""

    reusable: int
    on_host: int  # of those
    no_snapshot: int = 0  # cached after those, with no recurrent state to resume from


def root_hash(fingerprint: str, cache_salt: str) -> BlockHash:
    """The parent of a prompt's first block. Prompts with different roots share nothing."""
    named = f"{len(fingerprint)}:{fingerprint}{cache_salt}".encode(errors="surrogatepass")
    return hashlib.blake2b(named, digest_size=HASH_BYTES, person=b"root").digest()


def hash_blocks(
    parent: BlockHash, tokens: Sequence[int], block_size: int, salt: bytes = b""
) -> list[BlockHash]:
    """Hash each full block of `tokens`, chained from `parent`. `salt` is a namespace's group's."""
    data, size, hashes = token_ids(tokens).tobytes(), 4 * block_size, []
    for end in range(size, len(data) + 1, size):
        block = parent + data[end - size : end]
        parent = hashlib.blake2b(block, digest_size=HASH_BYTES, salt=salt).digest()
        hashes.append(parent)
    return hashes


def summary_key(block_hash: BlockHash) -> int:
    return int.from_bytes(block_hash[:8], "little")


def summary_keys(hashes: Sequence[BlockHash]) -> dict[int, int]:
    """The keys that a summary would list for this chain, each with its depth in blocks."""
    depths = takewhile(len(hashes).__ge__, _SUMMARY_DEPTHS)
    return {summary_key(hashes[depth - 1]): depth for depth in depths}


def last_summary_depth(depth: int) -> int:
    """The deepest block that a summary lists, of a chain of `depth` blocks."""
    return depth - depth % (1 << max(0, depth.bit_length() - 5))


def is_summary_depth(depth: int) -> bool:
    return depth == last_summary_depth(depth)
