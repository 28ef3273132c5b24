"""The kernels that touch the paged cache. Keys and values are each [slots, KV heads, size]."""

import triton
import triton.language as tl


@triton.jit
def write_kv(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    QUERY_WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program stores one token."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    d = tl.arange(0, BLOCK)
    live = (d < KV_WIDTH) & (slot >= 0)
    source = qkv + token * (QUERY_WIDTH + 2 * KV_WIDTH) + QUERY_WIDTH + d
    key = tl.load(source, mask=live, other=0.0)
    value = tl.load(source + KV_WIDTH, mask=live, other=0.0)
    tl.store(keys + slot * KV_WIDTH + d, key.to(keys.dtype.element_ty), mask=live)
    tl.store(values + slot * KV_WIDTH + d, value.to(values.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["table_stride", "window"])
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    tasks: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program attends for BLOCK_M rows of one sequence and one KV head.

    A row is one query head of one token, so a KV head is read once for its whole group.
    `scale` includes log2(e).
    """
    task, head = tl.program_id(0), tl.program_id(1)
    sequence, first_row = tl.load(tasks + 2 * task), tl.load(tasks + 2 * task + 1)
    start = tl.load(starts + sequence)
    rows = (tl.load(starts + sequence + 1) - start) * GROUP
    first_position = tl.load(positions + start)

    row, d = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    position = first_position + row // GROUP
    token = (start + row // GROUP).to(tl.int64)[:, None]
    column = (head * GROUP + row % GROUP)[:, None] * SIZE + d[None, :]
    real = (row < rows)[:, None] & (d < SIZE)[None, :]
    q = tl.load(qkv + token * (GROUP + 2) * KV_HEADS * SIZE + column, mask=real, other=0.0)

    end = first_position + (tl.minimum(first_row + BLOCK_M, rows) - 1) // GROUP + 1
    begin = tl.maximum(first_position + first_row // GROUP + 1 - window, 0) // BLOCK_N * BLOCK_N
    table = tables + sequence.to(tl.int64) * table_stride
    # The peak is finite from the start, because a window can hide a whole block from a row.
    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    sums = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for block in range(begin, end, BLOCK_N):
        n = block + tl.arange(0, BLOCK_N)
        # Widen before multiplying: a cache can exceed 2**31 elements.
        page = tl.load(table + n // PAGE, mask=n < end, other=0).to(tl.int64)
        at = ((page * PAGE + n % PAGE) * KV_HEADS + head)[:, None] * SIZE + d[None, :]
        stored = (n < end)[:, None] & (d < SIZE)[None, :]
        k = tl.load(keys + at, mask=stored, other=0.0).to(q.dtype)
        v = tl.load(values + at, mask=stored, other=0.0).to(q.dtype)

        distance = position[:, None] - n[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
        sums = sums * decay[:, None] + tl.dot(weights.to(q.dtype), v, input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        peak = top

    result = sums / tl.where(total > 0, total, 1.0)[:, None]
    tl.store(out + token * GROUP * KV_HEADS * SIZE + column, result.to(q.dtype), mask=real)
