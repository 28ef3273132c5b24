"""The delta rule's passes over a panel: WIDTH columns of a head's matrix, or a single one.

A `shape` is (rows, row stride, lanes). Even and odd rows have sums of their own, to hide the FMAs'
latency. A pass prefetches a cache line from `ahead` for every two rows.
"""

from typing import Any

from warmroute_kernels.cpu.simd.target import inline
from warmroute_kernels.cpu.simd.tile import prefetch
from warmroute_kernels.cpu.simd.vector import (
    WIDTH,
    Pointer,
    Vector,
    at,
    first,
    fma,
    load,
    splat,
    store,
)

# Added to every update, or an element that gets none would decay through the subnormal numbers,
# which are slow. It turns a multiplication into an FMA, and is far below the output norm's epsilon.
_FLOOR = 1e-15


@inline
def load_row(row: Pointer, lanes: int) -> Vector:
    return load(row) if lanes == WIDTH else splat(row[0])


@inline
def store_row(row: Pointer, lanes: int, values: Vector) -> None:
    if lanes == WIDTH:
        store(row, values)
    else:
        row[0] = first(values)


@inline
def recall(matrix: Pointer, shape: Any, key: Pointer, ahead: Pointer) -> Vector:
    """Return key @ matrix, summed exactly as `update` does it."""
    rows, stride, lanes = shape
    even = odd = splat(0.0)
    for pair in range(rows // 2):
        prefetch(at(ahead, pair * WIDTH))
        row = 2 * pair
        even = fma(splat(key[row]), load_row(at(matrix, row * stride), lanes), even)
        odd = fma(splat(key[row + 1]), load_row(at(matrix, (row + 1) * stride), lanes), odd)
    if rows % 2:
        even = fma(splat(key[rows - 1]), load_row(at(matrix, (rows - 1) * stride), lanes), even)
    return even + odd


@inline
def update(matrix: Pointer, shape: Any, token: Any, ahead: Pointer) -> Any:
    """Set matrix = kept * matrix + outer(key, error). Return query @ matrix and next key @ matrix.

    `token` is (kept, error, key, query, next key).
    """
    rows = shape[0]
    even = odd = splat(0.0), splat(0.0)
    for pair in range(rows // 2):
        prefetch(at(ahead, pair * WIDTH))
        even = _update_row(matrix, shape, token, 2 * pair, even)
        odd = _update_row(matrix, shape, token, 2 * pair + 1, odd)
    if rows % 2:
        even = _update_row(matrix, shape, token, rows - 1, even)
    return even[0] + odd[0], even[1] + odd[1]


@inline
def _update_row(matrix: Pointer, shape: Any, token: Any, row: int, sums: Any) -> Any:
    (_, stride, lanes), (kept, error, key, query, next_key) = shape, token
    place = at(matrix, row * stride)
    x = fma(splat(kept), load_row(place, lanes), fma(splat(key[row]), error, splat(_FLOOR)))
    store_row(place, lanes, x)
    return fma(splat(query[row]), x, sums[0]), fma(splat(next_key[row]), x, sums[1])


@inline
def clear(matrix: Pointer, shape: Any) -> None:
    rows, stride, lanes = shape
    for row in range(rows):
        store_row(at(matrix, row * stride), lanes, splat(0.0))


@inline
def copy(target: Pointer, matrix: Pointer, shape: Any) -> None:
    rows, stride, lanes = shape
    for row in range(rows):
        store_row(at(target, row * stride), lanes, load_row(at(matrix, row * stride), lanes))
