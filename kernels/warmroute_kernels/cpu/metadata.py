"""A batch as one array of int32, which every operation of a step is given."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmroute_kernels.cpu.attention.query_tiles import split_into_tasks
from warmroute_kernels.cpu.simd.target import inline
from warmroute_kernels.cpu.simd.vector import Pointer, at
from warmroute_kernels.interface import Batch, Heads

TOKENS, TASKS = range(2)  # it begins with these sizes


def of_batch(batch: Batch, heads: Heads) -> NDArray[np.int32]:
    members, bounds = split_into_tasks(batch, heads)
    sizes = len(batch.positions), len(bounds) // 3
    parts = sizes, batch.positions, batch.slots, members, bounds, batch.pages
    return np.concatenate(parts, dtype=np.int32)


def of_rows(tokens: int) -> NDArray[np.int32]:
    """For an operation that does not touch the cache."""
    return np.array([tokens, 0], np.int32)


@inline
def parts(step: Pointer) -> Any:
    """Pointers to the positions, the slots, the tasks' members and bounds, and the pages."""
    positions, tokens = at(step, 2), step[TOKENS]
    slots, members, bounds = (
        at(positions, tokens),
        at(positions, 2 * tokens),
        at(positions, 5 * tokens),
    )
    return positions, slots, members, bounds, at(bounds, 3 * step[TASKS])
