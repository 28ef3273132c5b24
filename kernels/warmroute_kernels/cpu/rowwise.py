"""The fused operations between the matrix products, each computed one token at a time."""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from warmroute_kernels.cpu import vector
from warmroute_kernels.cpu.target import inline, kernel, routine
from warmroute_kernels.cpu.vector import WIDTH, Pointer, Vector, at, load, narrow, splat, store
from warmroute_kernels.interface import PAGE

_FEW = 8  # tokens that take less time than handing them to other threads


@kernel
def add_norm(
    residual: NDArray[Any], delta: NDArray[Any], scale: NDArray[Any], eps: float, out: NDArray[Any]
) -> None:
    if len(out) <= _FEW:
        for token in range(len(out)):
            _add_norm(residual, delta, scale, eps, out, token)
    else:
        for token in prange(len(out)):
            _add_norm(residual, delta, scale, eps, out, np.intp(token))


@routine
def _add_norm(residual: Any, delta: Any, scale: Any, eps: float, out: Any, token: int) -> None:
    width = len(scale)
    row, change = at(residual, token * width), at(delta, token * width)
    for d in range(width):
        row[d] += change[d]
    _norm(row, at(scale, 0), width, eps, at(out, token * width))


@kernel
def norm_heads(qkv: NDArray[Any], scales: NDArray[Any], eps: float) -> None:
    heads, size = scales.shape
    for token in prange(len(qkv)):
        for head in range(heads):
            row = at(qkv, np.intp(token) * qkv.shape[1] + head * size)
            _norm(row, at(scales, head * size), size, eps, row)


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


@kernel
def rope_write(
    qkv: NDArray[Any],
    rotations: NDArray[Any],
    cache: NDArray[Any],
    positions: NDArray[Any],
    slots: NDArray[Any],
) -> None:
    if len(qkv) <= _FEW:
        for token in range(len(qkv)):
            _rope_write(qkv, rotations, cache, positions[token], slots[token], token)
    else:
        for token in prange(len(qkv)):
            _rope_write(qkv, rotations, cache, positions[token], slots[token], np.intp(token))


@routine
def _rope_write(qkv: Any, rotations: Any, cache: Any, position: int, slot: int, token: int) -> None:
    kv_heads, pages, page_size = cache.shape
    width, size = qkv.shape[1], rotations.shape[1]
    half, rotated = size // 2, width - kv_heads * size
    row, cos = at(qkv, token * width), at(rotations, position * size)
    sin = at(cos, half)
    for start in range(0, rotated, size):
        low, high = at(row, start), at(row, start + half)
        for d in range(half):
            low[d], high[d] = low[d] * cos[d] - high[d] * sin[d], high[d] * cos[d] + low[d] * sin[d]
    if slot < 0:
        return
    for head in range(kv_heads):
        page = at(cache, (head * pages + slot // PAGE) * page_size)
        key, value = at(row, rotated - (kv_heads - head) * size), at(row, rotated + head * size)
        stored = at(page, size * PAGE + slot % PAGE * (page_size // PAGE - size))
        for d in range(size):
            page[d * PAGE + slot % PAGE] = narrow(key[d], page)
        for d in range(size):
            stored[d] = narrow(value[d], page)


@kernel
def silu_mul(gate_up: NDArray[Any], out: NDArray[Any]) -> None:
    if len(out) <= _FEW:
        for token in range(len(out)):
            _silu_mul(gate_up, out, token)
    else:
        for token in prange(len(out)):
            _silu_mul(gate_up, out, np.intp(token))


@routine
def _silu_mul(gate_up: Any, out: Any, token: int) -> None:
    width = out.shape[1]
    gate, result = at(gate_up, 2 * token * width), at(out, token * width)
    up, whole = at(gate, width), width - width % WIDTH
    for d in range(0, whole, WIDTH):
        store(at(result, d), _silu(load(at(gate, d))) * load(at(up, d)))
    for d in range(whole, width):
        result[d] = vector.first(_silu(splat(gate[d]))) * up[d]


@inline
def _silu(x: Vector) -> Vector:
    return x / (splat(1.0) + vector.exp(splat(0.0) - vector.maximum(x, splat(-80.0))))
