"""The fused row-wise operations between the matmuls. A task is one token."""

from typing import Any

import numpy as np

from warmroute_kernels.cpu.metadata import NUM_TOKENS, sections
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import entry_point, inline, jit
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, Vector, at, load, splat, store
from warmroute_kernels.cpu.work_stealing import TASK_ID, next_task
from warmroute_kernels.interface import PAGE_SIZE


@entry_point
def add_norm(
    ctx: Any,
    metadata: Any,
    residual: Any,
    delta: Any,
    has_delta: int,
    scale: Any,
    eps: Any,
    out: Any,
    width: int,
) -> None:
    while next_task(ctx, metadata[NUM_TOKENS]):
        token = ctx[TASK_ID]
        row, delta_row = at(residual, token * width), at(delta, token * width)
        for d in range(width if has_delta else 0):
            row[d] += delta_row[d]
        _rms_norm(row, scale, width, eps[0], at(out, token * width))


@entry_point
def norm_heads(
    ctx: Any, metadata: Any, qkv: Any, width: int, scales: Any, heads: int, head_dim: int, eps: Any
) -> None:
    while next_task(ctx, metadata[NUM_TOKENS]):
        token = ctx[TASK_ID]
        for head in range(heads):
            row = at(qkv, token * width + head * head_dim)
            _rms_norm(row, at(scales, head * head_dim), head_dim, eps[0], row)


@jit
def _rms_norm(row: Pointer, scale: Pointer, width: int, eps: float, out: Pointer) -> None:
    vector_end = width - width % WIDTH
    squares = splat(0.0)
    for d in range(0, vector_end, WIDTH):
        squares = vector.fma(load(at(row, d)), load(at(row, d)), squares)
    total = vector.first(vector.reduce_sum(squares))
    for d in range(vector_end, width):
        total += row[d] * row[d]
    inverse_rms = np.float32(1 / np.sqrt(total / width + eps))
    for d in range(width):
        out[d] = row[d] * inverse_rms * scale[d]


@entry_point
def rope_write(
    ctx: Any,
    metadata: Any,
    qkv: Any,
    width: int,
    rotations: Any,
    head_dim: int,
    cache: Any,
    cache_shape: Any,
) -> None:
    kv_heads, num_pages, page_size = cache_shape[0], cache_shape[1], cache_shape[2]
    positions, slots = sections(metadata)[:2]
    qk_width, vector_end = width - kv_heads * head_dim, head_dim - head_dim % WIDTH
    while next_task(ctx, metadata[NUM_TOKENS]):
        token = ctx[TASK_ID]
        row, slot = at(qkv, token * width), slots[token]
        for start in range(0, qk_width, head_dim):
            _rotate(at(row, start), at(rotations, positions[token] * head_dim), head_dim // 2)
        for head in range(kv_heads if slot >= 0 else 0):
            page = at(cache, (head * num_pages + slot // PAGE_SIZE) * page_size)
            key, value = (
                at(row, qk_width - (kv_heads - head) * head_dim),
                at(row, qk_width + head * head_dim),
            )
            keys = at(page, slot % PAGE_SIZE)
            values = at(
                page, head_dim * PAGE_SIZE + slot % PAGE_SIZE * (page_size // PAGE_SIZE - head_dim)
            )
            for d in range(0, vector_end, WIDTH):
                vector.scatter(at(keys, d * PAGE_SIZE), PAGE_SIZE, load(at(key, d)))
                vector.scatter(at(values, d), 1, load(at(value, d)))
            for d in range(vector_end, head_dim):
                vector.scatter(at(keys, d * PAGE_SIZE), 0, splat(key[d]))
                vector.scatter(at(values, d), 0, splat(value[d]))


@entry_point
def rope(
    ctx: Any, metadata: Any, qkv: Any, width: int, rotations: Any, head_dim: int, heads: int
) -> None:
    """Apply RoPE to the first `heads` heads, without writing the KV cache."""
    positions = sections(metadata)[0]
    while next_task(ctx, metadata[NUM_TOKENS]):
        row, cos_sin = (
            at(qkv, ctx[TASK_ID] * width),
            at(rotations, positions[ctx[TASK_ID]] * head_dim),
        )
        for head in range(heads):
            _rotate(at(row, head * head_dim), cos_sin, head_dim // 2)


@inline
def _rotate(low: Pointer, cos: Pointer, half: int) -> None:
    high, sin, vector_end = at(low, half), at(cos, half), half - half % WIDTH
    for d in range(0, vector_end, WIDTH):
        x, y, c, s = load(at(low, d)), load(at(high, d)), load(at(cos, d)), load(at(sin, d))
        store(at(low, d), x * c - y * s)
        store(at(high, d), y * c + x * s)
    for d in range(vector_end, half):
        low[d], high[d] = low[d] * cos[d] - high[d] * sin[d], high[d] * cos[d] + low[d] * sin[d]


@entry_point
def silu_mul(ctx: Any, metadata: Any, gate_up: Any, out: Any, width: int) -> None:
    while next_task(ctx, metadata[NUM_TOKENS]):
        token = ctx[TASK_ID]
        gate, result = at(gate_up, 2 * token * width), at(out, token * width)
        up, vector_end = at(gate, width), width - width % WIDTH
        for d in range(0, vector_end, WIDTH):
            store(at(result, d), _silu(load(at(gate, d))) * load(at(up, d)))
        for d in range(vector_end, width):
            result[d] = vector.first(_silu(splat(gate[d]))) * up[d]


@inline
def _silu(x: Vector) -> Vector:
    return x / (splat(1.0) + vector.exp(splat(0.0) - vector.maximum(x, splat(-80.0))))
