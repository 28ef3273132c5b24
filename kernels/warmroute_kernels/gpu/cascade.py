"""Finds the leading pages that sequences share, where reading them once is worth a merge."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmroute_kernels.gpu.tiles import Tiles
from warmroute_kernels.interface import PAGE, Batch

Integers: TypeAlias = NDArray[np.int64]

LEVELS = 2  # of nesting: a tenant's prompt, say, and then the choices of one request

# Costs are in keys read by a narrow tile.
_WIDE_COST = 1.5
_ROW_COST = 4  # writing two partial results and reading them back
_MIN_SAVING = 512


class Group(NamedTuple):
    sequences: list[int]
    begin: int  # positions
    end: int
    tokens: int  # of all its sequences in this step


def find_groups(batch: Batch, tiles: Tiles, group_size: int) -> list[Group]:
    """A group comes before those that are nested in it."""
    counts = batch.starts[1:] - batch.starts[:-1]
    if len(counts) < 2:
        return []
    first_pages = batch.pages[batch.table_starts[:-1]]
    ranked = np.sort(first_pages)
    sharing = ranked.searchsorted(first_pages, "right") - ranked.searchsorted(first_pages) > 1
    # A longer run fills a tile by itself.
    (short,) = (sharing & (2 * counts <= tiles.wide.tokens)).nonzero()
    if len(short) < 2:
        return []
    sequences, shared = _in_page_order(batch, short)
    order = sequences.tolist()
    tokens = counts[sequences].tolist()
    alone = [1 if count <= tiles.narrow.tokens else _WIDE_COST for count in tokens]

    groups, ranges = [], [(0, len(order), 0, 0)]
    while ranges:
        first, last, begin, level = ranges.pop()
        end, count = min(shared[first : last - 1]), sum(tokens[first:last])
        reads_saved = sum(alone[first:last]) - _WIDE_COST * -(-count // tiles.wide.tokens)
        if reads_saved * (end - begin) - _ROW_COST * group_size * count >= _MIN_SAVING:
            groups.append(Group(order[first:last], begin, end, count))
            begin, level = end, level + 1
        # Runs of neighbours that share more than all of these do.
        for index in range(first, last) if level < LEVELS else ():
            if index == last - 1 or shared[index] == end:
                if index > first:
                    ranges.append((first, index + 1, begin, level))
                first = index + 1
    return groups


def _in_page_order(batch: Batch, sequences: Integers) -> tuple[Integers, list[int]]:
    """Sort sequences by their tables. Also return the tokens that each shares with the next."""
    stored = batch.positions[batch.starts[sequences]] // PAGE
    width = int(np.sort(stored)[-2]) + 1  # sharing takes two
    firsts = batch.table_starts[sequences]
    ends, pages = np.minimum(batch.table_starts[sequences + 1], firsts + width), batch.pages.data
    keys = [pages[a:b].tobytes() for a, b in zip(firsts.tolist(), ends.tolist(), strict=True)]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    padded = np.array([keys[index] for index in order], f"S{width * pages.itemsize}")
    tables, indices = padded.view(np.int32).reshape(-1, width), np.array(order)
    differs, stored = tables[1:] != tables[:-1], stored[indices]
    equal = np.where(differs.any(1), differs.argmax(1), width)
    shared = PAGE * np.minimum(equal, np.minimum(stored[1:], stored[:-1]))
    return sequences[indices], shared.tolist()
