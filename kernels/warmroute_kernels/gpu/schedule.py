"""Cuts a batch's attention into tasks, and lays the step out as one array of int32.

The kernels learn all that varies from this array, so one CUDA graph serves any batch of its size.

    header   (count, offset) of the narrow tasks, of the wide tasks and of the merges
    tokens   (position, offset of its page table, or -1 if it is not to be stored)
    members  (token, its first partial result, or -1 if the task's result is whole)
    tables   page numbers
    tasks    (offset of its members, members, offset of the table, begin, end, part, parts)
    merges   (token, its first partial result, partial results)

A task attends for a tile of tokens to one part of the positions from begin to end.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmroute_kernels.gpu.cascade import LEVELS, Group, Integers
from warmroute_kernels.gpu.tiles import Tile, Tiles
from warmroute_kernels.interface import Batch

HEADER = 8
NARROW, WIDE, MERGES = 0, 2, 4  # places in the header
WAVES = 3  # of programs, so that the last of them leave little of the card idle
_NO_END = 1 << 30
_PART = 5  # the place of that field in a task


class _Spans(NamedTuple):
    """Tiles of tokens, each with the positions that it reads. Their members follow each other."""

    members: Integers
    sequence: Integers
    begin: Integers
    end: Integers
    length: Integers
    wide: Integers


def max_partials(tokens: int, tiles: Tiles) -> int:
    return (1 + LEVELS) * tokens + WAVES * sum(
        tile.programs * min(tile.tokens, tokens) for tile in tiles
    )


def empty_step(size: int) -> NDArray[np.int32]:
    """`size` tokens of padding."""
    step = np.zeros(HEADER + 2 * size, np.int32)
    step[HEADER + 1 :: 2] = -1
    return step


def lay_out(batch: Batch, groups: list[Group], tiles: Tiles, size: int) -> NDArray[np.int32]:
    """The step, padded to `size` tokens. The host does this for every step, so calls are few."""
    tokens, counts = len(batch.positions), batch.starts[1:] - batch.starts[:-1]
    member_tokens, spans = _spans(batch, counts, groups, tiles)
    parts, wide = np.ones_like(spans.length), spans.wide > 0
    for own, tile in (~wide, tiles.narrow), (wide, tiles.wide):
        if len(lengths := spans.length[own]):
            parts[own] = _parts(lengths, tile)
    targets, merges = _partials(member_tokens, parts.repeat(spans.members))

    head = empty_step(size)
    tables_at = batch.table_starts + (len(head) + 2 * len(member_tokens))
    head[HEADER : HEADER + 2 * tokens : 2] = batch.positions
    stored_at = np.where(batch.slots < 0, -1, tables_at[:-1].repeat(counts))
    head[HEADER + 1 : HEADER + 2 * tokens : 2] = stored_at

    # Narrow tasks, then wide ones, and the longest of each first.
    order = (spans.wide * _NO_END - spans.length // parts).argsort()
    members_at = len(head) + 2 * _offsets(spans.members)
    fields = members_at, spans.members, tables_at[spans.sequence], spans.begin, spans.end
    tasks = np.array([*fields, parts, parts]).T[order.repeat(parts[order])]
    tasks[:, _PART] = _counting(parts[order])
    narrow = len(tasks) - int(parts[wide].sum())
    at = int(tables_at[-1])
    for place, entries in (NARROW, tasks[:narrow]), (WIDE, tasks[narrow:]), (MERGES, merges):
        head[place], head[place + 1] = len(entries), at
        at += entries.size
    members = np.array([member_tokens, targets]).T
    return np.concatenate([head, members, batch.pages, tasks, merges], axis=None, dtype=np.int32)


def _spans(
    batch: Batch, counts: NDArray[np.int32], groups: list[Group], tiles: Tiles
) -> tuple[Integers, _Spans]:
    """Each sequence's own tiles, then the groups'. Also return the token of each member."""
    tokens, covered, shared = [np.arange(batch.starts[-1])], np.zeros(len(counts), np.int64), []
    if groups:
        for sequences, begin, end, count in groups:
            covered[sequences] = end
            for left in range(count, 0, -tiles.wide.tokens):
                members = min(left, tiles.wide.tokens)
                shared.append((members, sequences[0], begin, end, end - begin, 1))
        grouped = np.array([sequence for group in groups for sequence in group.sequences])
        tokens.append(batch.starts[grouped].repeat(counts[grouped]) + _counting(counts[grouped]))

    sequence, sizes = np.arange(len(counts)), counts
    if counts.max() > tiles.wide.tokens:  # a prefill that takes several tiles
        repeats = -(-counts // tiles.wide.tokens)
        sequence = sequence.repeat(repeats)
        left_over = counts[sequence] - _counting(repeats) * tiles.wide.tokens
        sizes = np.minimum(left_over, tiles.wide.tokens)
    first, wide = covered[sequence], counts[sequence] > tiles.narrow.tokens
    length = batch.positions[sizes.cumsum() - 1] + 1 - first
    spans = np.array([sizes, sequence, first, np.full(len(first), _NO_END), length, wide])
    if shared:
        spans = np.concatenate([spans, np.array(shared).T], 1)
    return np.concatenate(tokens), _Spans(*spans)


def _parts(lengths: Integers, tile: Tile) -> Integers:
    """Split long reads until there are enough to fill the card."""
    waves = 1 if 4 * len(lengths) <= tile.programs else WAVES  # a few reads fill one wave well
    shares = lengths * (waves * tile.programs) // max(1, int(lengths.sum()))
    return np.maximum(1, np.minimum(shares, lengths // tile.min_part))


def _partials(member_tokens: Integers, member_parts: Integers) -> tuple[Integers, Integers]:
    """Each member's first partial result or -1, and the merges.

    A token's partial results lie together, in the order of its members.
    """
    results = np.bincount(member_tokens, member_parts).astype(np.int64)
    (merged,), targets = (results > 1).nonzero(), np.full(len(member_tokens), -1)
    if not len(merged):
        return targets, merged.reshape(0, 3)
    order = member_tokens.argsort(kind="stable")
    order = order[results[member_tokens[order]] > 1]
    targets[order] = _offsets(member_parts[order])
    return targets, np.array([merged, _offsets(results[merged]), results[merged]]).T


def _offsets(counts: NDArray[np.integer]) -> Integers:
    ends: Integers = counts.cumsum(dtype=np.int64)
    return ends - counts


def _counting(counts: NDArray[np.integer]) -> Integers:
    """0 to count - 1, for each count in turn."""
    firsts = _offsets(counts).repeat(counts)
    return np.arange(len(firsts)) - firsts
