"""A step's metadata as one int32 array, which every operation receives.

The array holds the number of tokens, and where the recurrent states' section and each KV group's
start. A KV group's section holds:

    header       the number of query tiles
    positions    one per token
    slots        one per token
    queries      (token, page table offset, position) per token, in tile order
    query tiles  (first query, number of queries, shared prefix length) per tile
    pages        the page tables

The states' section holds:

    header       the number of sequences, and the pages of a state
    starts       each sequence's first token, and then the number of tokens
    snapshots    each sequence's first snapshot, and then the number of snapshots
    tokens       each snapshot's, and then -1
    pages        each sequence's page table, and then each snapshot's
"""

from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmroute_kernels.cpu.attention.query_tiles import split_into_query_tiles
from warmroute_kernels.cpu.simd.target import inline
from warmroute_kernels.cpu.simd.vector import Pointer, at
from warmroute_kernels.interface import Batch, Heads
from warmroute_kernels.page_tables import page_tables_of, slot_mapping_of

NUM_TOKENS = 0  # its index
_STATES, _KV_GROUPS = 1, 2


def for_batch(batch: Batch, heads: Heads, window_heads: Heads) -> NDArray[np.int32]:
    num_groups = 1 + (len(batch.window_tables.pages) if batch.window_tables else 0)
    parts = [_states_section(batch)]
    for group in range(num_groups):
        if group < 2:  # the window groups differ only in their pages
            queries, tiles = split_into_query_tiles(batch, window_heads if group else heads, group)
        slots, pages = slot_mapping_of(batch, group), page_tables_of(batch, group)[1]
        parts.append(([len(tiles) // 3], batch.positions, slots, queries, tiles, pages))
    starts = accumulate(
        (sum(map(len, part)) for part in parts[:-1]), initial=_KV_GROUPS + num_groups
    )
    return np.concatenate([[len(batch.positions), *starts], *chain(*parts)], dtype=np.int32)


def _states_section(batch: Batch) -> tuple[Any, ...]:
    if not batch.state_tables:
        return ([0],)
    pages, tokens, snapshot_pages = batch.state_tables
    firsts = np.searchsorted(tokens, batch.starts)
    return pages.shape, batch.starts, firsts, tokens, [-1], pages.ravel(), snapshot_pages.ravel()


def for_num_tokens(tokens: int) -> NDArray[np.int32]:
    """Metadata for an operation that does not touch the KV cache."""
    return np.array([tokens], np.int32)


@inline
def num_query_tiles(metadata: Pointer, kv_group: int) -> Any:
    return metadata[metadata[_KV_GROUPS + kv_group]]


@inline
def sections(metadata: Pointer, kv_group: int) -> Any:
    """Pointers to the positions, slots, queries, query tiles and pages."""
    positions, tokens = at(metadata, metadata[_KV_GROUPS + kv_group] + 1), metadata[NUM_TOKENS]
    slots, queries, query_tiles = (
        at(positions, tokens),
        at(positions, 2 * tokens),
        at(positions, 5 * tokens),
    )
    pages = at(query_tiles, 3 * num_query_tiles(metadata, kv_group))
    return positions, slots, queries, query_tiles, pages


@inline
def num_states(metadata: Pointer) -> Any:
    return metadata[metadata[_STATES]]


@inline
def sequence_state(metadata: Pointer, sequence: int) -> Any:
    """A sequence's start and end, whether it is at position 0, its table and its first snapshot."""
    starts, snapshots, _, pages, width = _state_sections(metadata)
    start, end = np.intp(starts[sequence]), np.intp(starts[sequence + 1])
    is_new = sections(metadata, 0)[0][start] == 0
    return start, end, is_new, at(pages, sequence * width), np.intp(snapshots[sequence])


@inline
def snapshot_of(metadata: Pointer, snapshot: int) -> Any:
    """A snapshot's token and page table. The one after the last has a token of -1."""
    _, _, tokens, pages, width = _state_sections(metadata)
    return tokens[snapshot], at(pages, (num_states(metadata) + snapshot) * width)


@inline
def _state_sections(metadata: Pointer) -> Any:
    header = at(metadata, metadata[_STATES])
    sequences, starts = header[0], at(header, 2)
    snapshots, tokens = at(starts, sequences + 1), at(starts, 2 * (sequences + 1))
    return starts, snapshots, tokens, at(tokens, snapshots[sequences] + 1), header[1]
