"""Splits a batch's attention into tasks, and packs the step's metadata into one int32 array.

The kernels read all that varies from this array, so one CUDA graph serves any batch of its size.

    header   (count, offset) of the narrow tasks, of the wide tasks and of the merges; then the
             distance from one KV group's page tables to the next group's; then the number of
             tokens that are not padding; then (count, offset) of the three lists that
             `linear_attention/tasks.py` appends
    tokens   (position, page table offset, or NO_WRITE to skip the KV write)
    queries  (token, its first partial output, or -1 if the task writes the final output)
    tables   page numbers
    tasks    (queries offset, number of queries, page table offset, begin, end, split, splits)
    merges   (token, its first partial output, number of partial outputs)

A task is attention for one query tile over one KV split of the positions from begin to end. A token
has one query entry for its own keys, and another for each shared prefix that it is part of.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmroute_kernels.gpu.cascade import MAX_LEVELS, Integers, SharedPrefix
from warmroute_kernels.gpu.tiles import Tile, Tiles
from warmroute_kernels.interface import PAGE_SIZE, Batch, PageTables

HEADER_SIZE = 14
NARROW, WIDE, MERGES, GROUP_STRIDE, TOKENS = 0, 2, 4, 6, 7  # header fields
STATE_LISTS = 8, 10, 12  # and those of the short sequences, the long ones and the chunks
NO_WRITE = -(1 << 30)  # a table that leaves out its first pages may have a negative offset too
WAVES = 3  # waves of programs to aim for, so that the last wave leaves few SMs idle
_NO_END = 1 << 30
_SPLIT_FIELD = 5  # index of `split` in a task


class _QueryTiles(NamedTuple):
    """Query tiles and the KV range of each, as parallel arrays. Their queries are consecutive."""

    num_queries: Integers
    sequence: Integers
    begin: Integers
    end: Integers
    length: Integers
    wide: Integers


def max_partials(tokens: int, tiles: Tiles) -> int:
    """An upper bound on the partial outputs of any step of `tokens` tokens."""
    per_wave = sum(tile.programs * min(tile.tokens, tokens) for tile in tiles)
    return (1 + MAX_LEVELS) * tokens + WAVES * per_wave


def padding_metadata(size: int) -> NDArray[np.int32]:
    """Metadata for `size` padding tokens and no tasks."""
    metadata = np.zeros(HEADER_SIZE + 2 * size, np.int32)
    metadata[HEADER_SIZE + 1 :: 2] = NO_WRITE
    return metadata


def build_metadata(
    batch: Batch, tables: PageTables, prefixes: list[SharedPrefix], tiles: Tiles, size: int
) -> NDArray[np.int32]:
    """Build the metadata, padded to `size` tokens. It runs every step, so NumPy calls are few."""
    tokens, counts = len(batch.positions), batch.starts[1:] - batch.starts[:-1]
    query_tokens, q_tiles = _query_tiles(batch, counts, tables.first_pages, prefixes, tiles)
    splits, wide = np.ones_like(q_tiles.length), q_tiles.wide > 0
    for selected, tile in (~wide, tiles.narrow), (wide, tiles.wide):
        if len(lengths := q_tiles.length[selected]):
            splits[selected] = _num_splits(lengths, tile)
    first_partials, merges = _assign_partials(query_tokens, splits.repeat(q_tiles.num_queries))

    head = padding_metadata(size)
    first_table = len(head) + 2 * len(query_tokens)
    table_offsets = tables.table_starts[:-1] - tables.first_pages + first_table
    head[GROUP_STRIDE], head[TOKENS] = tables.pages.shape[1], tokens
    head[HEADER_SIZE : HEADER_SIZE + 2 * tokens : 2] = batch.positions
    write_tables = np.where(batch.slot_mapping < 0, NO_WRITE, table_offsets.repeat(counts))
    head[HEADER_SIZE + 1 : HEADER_SIZE + 2 * tokens : 2] = write_tables

    # Narrow tasks, then wide ones, and the longest of each first.
    order = (q_tiles.wide * _NO_END - q_tiles.length // splits).argsort()
    query_offsets = len(head) + 2 * _exclusive_cumsum(q_tiles.num_queries)
    fields = (
        query_offsets,
        q_tiles.num_queries,
        table_offsets[q_tiles.sequence],
        q_tiles.begin,
        q_tiles.end,
    )
    tasks = np.array([*fields, splits, splits]).T[order.repeat(splits[order])]
    tasks[:, _SPLIT_FIELD] = concat_aranges(splits[order])
    num_narrow = len(tasks) - int(splits[wide].sum())
    offset = first_table + tables.pages.size
    for field, entries in (
        (NARROW, tasks[:num_narrow]),
        (WIDE, tasks[num_narrow:]),
        (MERGES, merges),
    ):
        head[field], head[field + 1] = len(entries), offset
        offset += entries.size
    queries = np.array([query_tokens, first_partials]).T
    return np.concatenate([head, queries, tables.pages, tasks, merges], axis=None, dtype=np.int32)


def _query_tiles(
    batch: Batch,
    counts: NDArray[np.int32],
    first_pages: NDArray[np.int32],
    prefixes: list[SharedPrefix],
    tiles: Tiles,
) -> tuple[Integers, _QueryTiles]:
    """Return each query's token, and the tiles: each sequence's own, then the shared prefixes'."""
    tokens = [np.arange(batch.starts[-1])]
    prefix_end = first_pages * PAGE_SIZE
    prefix_tiles = []
    if prefixes:
        for sequences, begin, end, count in prefixes:
            prefix_end[sequences] = end
            for left in range(count, 0, -tiles.wide.tokens):
                num_queries = min(left, tiles.wide.tokens)
                prefix_tiles.append((num_queries, sequences[0], begin, end, end - begin, 1))
        sharing = np.array([sequence for prefix in prefixes for sequence in prefix.sequences])
        tokens.append(
            batch.starts[sharing].repeat(counts[sharing]) + concat_aranges(counts[sharing])
        )

    sequence, sizes = np.arange(len(counts)), counts
    if counts.max() > tiles.wide.tokens:  # a prefill that takes several tiles
        repeats = -(-counts // tiles.wide.tokens)
        sequence = sequence.repeat(repeats)
        left_over = counts[sequence] - concat_aranges(repeats) * tiles.wide.tokens
        sizes = np.minimum(left_over, tiles.wide.tokens)
    first, wide = prefix_end[sequence], counts[sequence] > tiles.narrow.tokens
    length = batch.positions[sizes.cumsum() - 1] + 1 - first
    query_tiles = np.array([sizes, sequence, first, np.full(len(first), _NO_END), length, wide])
    if prefix_tiles:
        query_tiles = np.concatenate([query_tiles, np.array(prefix_tiles).T], 1)
    return np.concatenate(tokens), _QueryTiles(*query_tiles)


def _num_splits(lengths: Integers, tile: Tile) -> Integers:
    """KV splits per query tile: long ranges are split until there is work for the whole GPU."""
    waves = 1 if 4 * len(lengths) <= tile.programs else WAVES  # enough when tiles are few
    shares = lengths * (waves * tile.programs) // max(1, int(lengths.sum()))
    return np.maximum(1, np.minimum(shares, lengths // tile.min_split_keys))


def _assign_partials(query_tokens: Integers, query_splits: Integers) -> tuple[Integers, Integers]:
    """Return each query's first partial output (or -1), and the merges.

    A token's partial outputs are contiguous, in the order of its queries.
    """
    num_partials = np.bincount(query_tokens, query_splits).astype(np.int64)
    (merged,) = (num_partials > 1).nonzero()
    first_partials = np.full(len(query_tokens), -1)
    if not len(merged):
        return first_partials, merged.reshape(0, 3)
    order = query_tokens.argsort(kind="stable")
    order = order[num_partials[query_tokens[order]] > 1]
    first_partials[order] = _exclusive_cumsum(query_splits[order])
    counts = num_partials[merged]
    return first_partials, np.array([merged, _exclusive_cumsum(counts), counts]).T


def _exclusive_cumsum(counts: NDArray[np.integer]) -> Integers:
    ends: Integers = counts.cumsum(dtype=np.int64)
    return ends - counts


def concat_aranges(counts: NDArray[np.integer]) -> Integers:
    """Concatenate `arange(count)` for each count."""
    firsts = _exclusive_cumsum(counts).repeat(counts)
    return np.arange(len(firsts)) - firsts
