"""Finds the leading pages that sequences share, where reading them once is worth a merge."""

from typing import NamedTuple

import numpy as np

from warmroute_kernels.gpu.tiles import Tiles
from warmroute_kernels.interface import PAGE, Batch

LEVELS = 2  # of nesting: a tenant's prompt, say, and then the choices of one request

# Costs are in keys read by a narrow tile.
_WIDE_COST = 1.5
_ROW_COST = 4  # writing two partial results and reading them back
_LEAST_SAVING = 512


class Group(NamedTuple):
    sequences: list[int]
    begin: int  # positions
    end: int


def find_groups(batch: Batch, tiles: Tiles, group_size: int) -> list[Group]:
    """A group comes before those that are nested in it."""
    counts = np.diff(batch.starts)
    # A longer run fills a tile by itself.
    short = np.flatnonzero(2 * counts <= tiles.wide.tokens).tolist()
    if len(short) < 2:
        return []
    stored = batch.positions[batch.starts[:-1]] // PAGE
    tables = batch.tables[:, : np.sort(stored[short])[-2] + 1]  # sharing takes two
    order = sorted(short, key=lambda sequence: tables[sequence].tobytes())
    tables, stored = tables[order], stored[order]
    differs = tables[1:] != tables[:-1]
    equal = np.where(differs.any(1), differs.argmax(1), tables.shape[1])
    shared = (PAGE * np.minimum(equal, np.minimum(stored[1:], stored[:-1]))).tolist()  # with next
    tokens = counts[order].tolist()
    alone = [1 if count <= tiles.narrow.tokens else _WIDE_COST for count in tokens]

    groups, ranges = [], [(0, len(order), 0, 0)]
    while ranges:
        first, last, begin, level = ranges.pop()
        if last - first < 2 or level == LEVELS:
            continue
        end, count = min(shared[first : last - 1]), sum(tokens[first:last])
        reads_saved = sum(alone[first:last]) - _WIDE_COST * -(-count // tiles.wide.tokens)
        if reads_saved * (end - begin) - _ROW_COST * group_size * count >= _LEAST_SAVING:
            groups.append(Group(order[first:last], begin, end))
            begin, level = end, level + 1
        for index in range(first, last):
            if index == last - 1 or shared[index] == end:
                ranges.append((first, index + 1, begin, level))
                first = index + 1
    return groups
