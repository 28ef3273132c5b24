"""A step's metadata as one int32 array, which every operation receives.

The array holds, in order:

    header       the number of tokens, and of query tiles
    positions    one per token
    slots        one per token
    queries      (token, page table offset, position) per token, in tile order
    query tiles  (first query, number of queries, shared prefix length) per tile
    pages        the page tables
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmroute_kernels.cpu.attention.query_tiles import split_into_query_tiles
from warmroute_kernels.cpu.simd.target import inline
from warmroute_kernels.cpu.simd.vector import Pointer, at
from warmroute_kernels.interface import Batch, Heads

NUM_TOKENS, NUM_QUERY_TILES = range(2)  # indices in the header


def for_batch(batch: Batch, heads: Heads) -> NDArray[np.int32]:
    queries, query_tiles = split_into_query_tiles(batch, heads)
    header = len(batch.positions), len(query_tiles) // 3
    arrays = header, batch.positions, batch.slot_mapping, queries, query_tiles, batch.pages
    return np.concatenate(arrays, dtype=np.int32)


def for_num_tokens(tokens: int) -> NDArray[np.int32]:
    """Header-only metadata, for an operation that does not touch the KV cache."""
    return np.array([tokens, 0], np.int32)


@inline
def sections(metadata: Pointer) -> Any:
    """Pointers to the positions, slots, queries, query tiles and pages."""
    positions, tokens = at(metadata, 2), metadata[NUM_TOKENS]
    slots, queries, query_tiles = (
        at(positions, tokens),
        at(positions, 2 * tokens),
        at(positions, 5 * tokens),
    )
    return positions, slots, queries, query_tiles, at(query_tiles, 3 * metadata[NUM_QUERY_TILES])
