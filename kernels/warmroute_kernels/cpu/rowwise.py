"""The fused operations between the matrix products. An item of work is one token."""

from typing import Any

import numpy as np

from warmroute_kernels.cpu.metadata import TOKENS, parts
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import inline, routine, versioned
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, Vector, at, load, splat, store
from warmroute_kernels.cpu.work_stealing import ITEM, take
from warmroute_kernels.interface import PAGE


@versioned
def add_norm(
    seat: Any,
    step: Any,
    residual: Any,
    delta: Any,
    adds: int,
    scale: Any,
    eps: Any,
    out: Any,
    width: int,
) -> None:
    while take(seat, step[TOKENS]):
        token = seat[ITEM]
        row, change = at(residual, token * width), at(delta, token * width)
        for d in range(width if adds else 0):
            row[d] += change[d]
        _norm(row, scale, width, eps[0], at(out, token * width))


@versioned
def norm_heads(
    seat: Any, step: Any, qkv: Any, width: int, scales: Any, heads: int, size: int, eps: Any
) -> None:
    while take(seat, step[TOKENS]):
        token = seat[ITEM]
        for head in range(heads):
            row = at(qkv, token * width + head * size)
            _norm(row, at(scales, head * size), size, eps[0], row)


@routine
def _norm(row: Pointer, scale: Pointer, width: int, eps: float, out: Pointer) -> None:
    whole = width - width % WIDTH
    squares = splat(0.0)
    for d in range(0, whole, WIDTH):
        squares = vector.fma(load(at(row, d)), load(at(row, d)), squares)
    total = vector.first(vector.sum_across(squares))
    for d in range(whole, width):
        total += row[d] * row[d]
    factor = np.float32(1 / np.sqrt(total / width + eps))
    for d in range(width):
        out[d] = row[d] * factor * scale[d]


@versioned
def rope_write(
    seat: Any, step: Any, qkv: Any, width: int, rotations: Any, size: int, cache: Any, shape: Any
) -> None:
    kv_heads, pages, page_size = shape[0], shape[1], shape[2]
    positions, slots = parts(step)[:2]
    rotated, whole = width - kv_heads * size, size - size % WIDTH
    while take(seat, step[TOKENS]):
        token = seat[ITEM]
        row, slot = at(qkv, token * width), slots[token]
        for start in range(0, rotated, size):
            _rotate(at(row, start), at(rotations, positions[token] * size), size // 2)
        for head in range(kv_heads if slot >= 0 else 0):
            page = at(cache, (head * pages + slot // PAGE) * page_size)
            key, value = at(row, rotated - (kv_heads - head) * size), at(row, rotated + head * size)
            keys = at(page, slot % PAGE)
            values = at(page, size * PAGE + slot % PAGE * (page_size // PAGE - size))
            for d in range(0, whole, WIDTH):
                vector.scatter(at(keys, d * PAGE), PAGE, load(at(key, d)))
                vector.scatter(at(values, d), 1, load(at(value, d)))
            for d in range(whole, size):
                vector.scatter(at(keys, d * PAGE), 0, splat(key[d]))
                vector.scatter(at(values, d), 0, splat(value[d]))


@versioned
def rope(seat: Any, step: Any, qkv: Any, width: int, rotations: Any, size: int, heads: int) -> None:
    """Rotate the first `heads` heads, and store nothing."""
    positions = parts(step)[0]
    while take(seat, step[TOKENS]):
        row, angles = at(qkv, seat[ITEM] * width), at(rotations, positions[seat[ITEM]] * size)
        for head in range(heads):
            _rotate(at(row, head * size), angles, size // 2)


@inline
def _rotate(low: Pointer, cos: Pointer, half: int) -> None:
    high, sin, whole = at(low, half), at(cos, half), half - half % WIDTH
    for d in range(0, whole, WIDTH):
        x, y, c, s = load(at(low, d)), load(at(high, d)), load(at(cos, d)), load(at(sin, d))
        store(at(low, d), x * c - y * s)
        store(at(high, d), y * c + x * s)
    for d in range(whole, half):
        low[d], high[d] = low[d] * cos[d] - high[d] * sin[d], high[d] * cos[d] + low[d] * sin[d]


@versioned
def silu_mul(seat: Any, step: Any, gate_up: Any, out: Any, width: int) -> None:
    while take(seat, step[TOKENS]):
        token = seat[ITEM]
        gate, result = at(gate_up, 2 * token * width), at(out, token * width)
        up, whole = at(gate, width), width - width % WIDTH
        for d in range(0, whole, WIDTH):
            store(at(result, d), _silu(load(at(gate, d))) * load(at(up, d)))
        for d in range(whole, width):
            result[d] = vector.first(_silu(splat(gate[d]))) * up[d]


@inline
def _silu(x: Vector) -> Vector:
    return x / (splat(1.0) + vector.exp(splat(0.0) - vector.maximum(x, splat(-80.0))))
