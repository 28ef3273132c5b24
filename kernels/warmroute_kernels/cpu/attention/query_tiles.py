"""Cuts a batch into tasks: tokens whose queries share one pass over a KV head's pages."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from warmroute_kernels.interface import PAGE, Batch, Heads

SPAN = 256  # keys whose scores are held at once
_TASK_ROWS = 24  # query heads, over all of a task's tokens


def task_tokens(heads: Heads) -> int:
    return max(1, _TASK_ROWS // heads.group)


def split_into_tasks(batch: Batch, heads: Heads) -> tuple[list[int], list[int]]:
    """A prefill is cut into pieces. Decodes that share their first span of pages are joined.

    Return two flat lists of triples. The members, task by task: (token, where its
    sequence's table begins, position).
    The tasks: (first member, members, leading keys that all of them read from the same pages).
    """
    most, starts, positions = task_tokens(heads), batch.starts.tolist(), batch.positions.tolist()
    tasks: list[list[tuple[int, int, int]]] = []
    joinable: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for table, (start, end) in zip(batch.table_starts.tolist(), pairwise(starts), strict=False):
        own = [(token, table, positions[token]) for token in range(start, end)]
        if len(own) < most and own[0][2] >= SPAN:
            joinable[batch.pages[table + SPAN // PAGE - 1]] += own
        else:
            tasks += (own[first : first + most] for first in range(0, len(own), most))
    for group in joinable.values():
        tasks += (group[first : first + most] for first in range(0, len(group), most))
    bounds, first = list[int](), 0
    for task in tasks:
        bounds += first, len(task), _shared_keys(batch, task)
        first += len(task)
    return [number for task in tasks for member in task for number in member], bounds


def _shared_keys(batch: Batch, task: list[tuple[int, int, int]]) -> int:
    """In whole spans, so that each query sums in the same order as it would alone."""
    if task[0][1] == task[-1][1]:
        return 0
    _, firsts, positions = zip(*task, strict=True)
    tables = np.stack([batch.pages[first : first + min(positions) // PAGE] for first in firsts])
    same = np.append((tables == tables[0]).all(0), False)
    return int(same.argmin()) * PAGE // SPAN * SPAN
