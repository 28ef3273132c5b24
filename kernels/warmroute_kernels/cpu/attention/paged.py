"""Paged attention for prefill and decode, reading pages in place.

A layer's cache is [KV heads, pages, keys then values]. A page's keys are [head size, PAGE], so
that a vector spans tokens, and its values are [PAGE, padded head size].

The softmax runs over spans that start at multiples of SPAN, and a hidden key adds an exact zero.
So a query's result does not depend on which other queries are computed with it.
"""

from typing import Any

import numpy as np

from warmroute_kernels.cpu.attention.pages import key_panel, stored, value_page
from warmroute_kernels.cpu.attention.query_tiles import SPAN, task_tokens
from warmroute_kernels.cpu.linear.matmul import even_piece
from warmroute_kernels.cpu.metadata import TASKS, parts
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import LANES, inline, routine, versioned
from warmroute_kernels.cpu.simd.tile import PANEL, ROWS, multiply
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, load, padded, splat, store
from warmroute_kernels.cpu.work_stealing import ITEM, THREAD, take
from warmroute_kernels.interface import PAGE, Heads

_NO_WINDOW = 1 << 30


def scratch_values(heads: Heads) -> int:
    """The float32 values that one thread works in."""
    stride: int = padded.py_func(heads.size)
    return 2 * PAGE * stride + task_tokens(heads) * heads.group * (SPAN + 2 * WIDTH + 2 * stride)


@versioned
def attend(
    seat: Any,
    step: Any,
    qkv: Any,
    cache: Any,
    shape: Any,
    group: int,
    size: int,
    window: int,
    scratch: Any,
    scratch_width: int,
    out: Any,
) -> None:
    """An item is one task for one KV head. `shape` is the cache's."""
    kv_heads, pages, page_size, tasks = shape[0], shape[1], shape[2], step[TASKS]
    members, bounds, tables = parts(step)[2:]
    while take(seat, kv_heads * tasks):
        item = seat[ITEM]
        head, task = item // tasks, at(bounds, item % tasks * 3)
        own = at(scratch, seat[THREAD] * scratch_width)  # two widened pages, then the rest
        _attend_task(
            (at(qkv, head * group * size), kv_heads * (group + 2) * size),
            (at(out, head * group * size), kv_heads * group * size),
            (at(cache, head * pages * page_size), page_size, size, own),
            tables,
            (at(members, 3 * task[0]), np.intp(task[1]), np.intp(task[2])),
            (group, size, window or _NO_WINDOW),
            at(own, 2 * PAGE * padded(size)),
        )


@routine
def _attend_task(
    source: Any, target: Any, pages: Any, tables: Any, task: Any, shape: Any, scratch: Pointer
) -> None:
    """Attend for the query heads of one KV head. A row is one head of one token."""
    (members, tokens, shared), (group, size, _) = task, shape
    rows, stride = tokens * group, padded(size)
    scores = scratch
    peaks = at(scores, rows * SPAN)
    totals = at(peaks, rows * WIDTH)
    sums = at(totals, rows * WIDTH)
    queries = at(sums, rows * stride)

    scale = np.float32(1 / np.sqrt(size))
    for row in range(rows):
        query = at(source[0], members[row // group * 3] * source[1] + row % group * size)
        for d in range(size):
            queries[row * stride + d] = query[d] * scale
        for d in range(stride):
            sums[row * stride + d] = 0
        store(at(peaks, row * WIDTH), splat(-1e30))
        store(at(totals, row * WIDTH), splat(0.0))

    # All rows pass over the shared keys together, and then each sequence's over its own.
    first, last, begin, end = 0, tokens, 0, shared
    while first < tokens:
        row = first * group
        _sweep(
            pages,
            at(tables, members[3 * first + 1]),
            (at(members, 3 * first), last - first, begin, end),
            shape,
            (at(peaks, row * WIDTH), at(totals, row * WIDTH), at(sums, row * stride)),
            at(queries, row * stride),
            scores,
        )
        first = last = last if end > shared else 0
        while last < tokens and members[3 * last + 1] == members[3 * first + 1]:
            last += 1
        begin, end = shared, members[3 * last - 1] + 1

    for row in range(rows):
        result = at(target[0], members[row // group * 3] * target[1] + row % group * size)
        share = np.float32(1) / vector.first(vector.sum_across(load(at(totals, row * WIDTH))))
        for d in range(size):
            result[d] = sums[row * stride + d] * share


@routine
def _sweep(
    pages: Any, table: Pointer, part: Any, shape: Any, state: Any, queries: Pointer, scores: Pointer
) -> None:
    """Add the keys from `start` to `length` to the softmax of some members' rows."""
    (members, tokens, start, length), (group, size, window) = part, shape
    (peaks, totals, sums), itemsize = state, vector.item_size(pages[0])
    rows, stride = tokens * group, padded(size)
    height = even_piece(rows, ROWS)
    oldest = length
    for token in range(tokens):
        oldest = min(oldest, max(start, members[3 * token + 2] + 1 - window))
    oldest = oldest // PAGE * PAGE
    for span in range(oldest // SPAN * SPAN, length, SPAN):
        begin, end = max(span, oldest), min(span + SPAN, length)
        for key in range(begin, end, PANEL):
            keys = key_panel(pages, table, key, length)
            upcoming = (
                stored(pages, table, key + 32, length),
                stored(pages, table, key + 32 + LANES, length),
            )
            for row in range(0, rows, height):
                multiply(
                    min(height, rows - row),
                    size,
                    (at(queries, row * stride), stride),
                    keys,
                    (at(scores, row * SPAN + key - begin), SPAN),
                    False,
                    (upcoming, PAGE * itemsize),
                )
        for row in range(rows):
            newest = members[row // group * 3 + 2] - begin
            own = at(peaks, row * WIDTH), at(totals, row * WIDTH), at(sums, row * stride)
            _weigh(at(scores, row * SPAN), end - begin, newest - window, newest, own, stride)
        for key in range(begin, end, PAGE):
            values = value_page(pages, table, key, length)
            following = at(stored(pages, table, key + 2 * PAGE, length), size * PAGE)
            for row in range(0, rows, height):
                for d in range(0, stride, PANEL):
                    multiply(
                        min(height, rows - row),
                        min(PAGE, end - key),
                        (at(scores, row * SPAN + key - begin), SPAN),
                        (at(values, d), stride, LANES),
                        (at(sums, row * stride + d), stride),
                        True,
                        ((at(following, d * PAGE),), PANEL * itemsize),
                    )


@inline
def _weigh(scores: Pointer, count: int, expired: int, newest: int, state: Any, stride: int) -> None:
    """Turn a row's scores into weights, and rescale what it has summed so far to the new peak.

    Only the scores after index `expired`, up to index `newest`, are visible to the row.
    """
    peak, total, sums = state
    count += -count % WIDTH
    for key in range(min(expired + 1, count)):
        scores[key] = -np.inf
    for key in range(max(newest + 1, 0), count):
        scores[key] = -np.inf

    top = load(peak)
    for key in range(0, count, WIDTH):
        top = vector.maximum(top, load(at(scores, key)))
    top = vector.max_across(top)
    decay = vector.exp(load(peak) - top)
    running = load(total) * decay
    for key in range(0, count, WIDTH):
        weights = vector.exp(load(at(scores, key)) - top)
        store(at(scores, key), weights)
        running = running + weights
    store(peak, top)
    store(total, running)
    for d in range(0, stride, WIDTH):
        store(at(sums, d), load(at(sums, d)) * decay)
