"""The fused row-wise operations between the matmuls. A task is one row."""

from typing import Any

import numpy as np

from warmroute_kernels.cpu.attention.layout import HEAD_DIM, KV_GROUP, KV_HEADS, page_of_slot
from warmroute_kernels.cpu.graph import CpuGraph, strided
from warmroute_kernels.cpu.memory import Floats
from warmroute_kernels.cpu.metadata import NUM_TOKENS, sections
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import entry_point, inline, jit
from warmroute_kernels.cpu.simd.vector import (
    WIDTH,
    Pointer,
    Vector,
    at,
    load,
    padded_head_dim,
    splat,
    store,
)
from warmroute_kernels.cpu.work_stealing import TASK_ID, next_task
from warmroute_kernels.interface import PAGE_SIZE, Activation


@entry_point
def add_norm(
    ctx: Any,
    metadata: Any,
    residual: Any,
    delta: Any,
    has_delta: int,
    multipliers: Any,
    scale: Any,
    eps: Any,
    out: Any,
    width: int,
) -> None:
    row_multiplier, delta_multiplier = multipliers[0], multipliers[1]
    while next_task(ctx, metadata[NUM_TOKENS]):
        token = ctx[TASK_ID]
        row, delta_row = at(residual, token * width), at(delta, token * width)
        for d in range(width if has_delta else 0):
            row[d] = row_multiplier * row[d] + delta_multiplier * delta_row[d]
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


@inline
def sum_of_squares(row: Pointer, width: int) -> Any:
    vector_end = width - width % WIDTH
    squares = splat(0.0)
    for d in range(0, vector_end, WIDTH):
        squares = vector.fma(load(at(row, d)), load(at(row, d)), squares)
    total = vector.first(vector.reduce_sum(squares))
    for d in range(vector_end, width):
        total += row[d] * row[d]
    return total


@jit
def _rms_norm(row: Pointer, scale: Pointer, width: int, eps: float, out: Pointer) -> None:
    inverse_rms = np.float32(1 / np.sqrt(sum_of_squares(row, width) / width + eps))
    for d in range(width):
        out[d] = row[d] * inverse_rms * scale[d]


@entry_point
def rope_write(
    ctx: Any,
    metadata: Any,
    qkv: Any,
    width: int,
    rotations: Any,
    rotary_dim: int,
    cache: Any,
    layout: Any,
) -> None:
    kv_heads, head_dim = layout[KV_HEADS], layout[HEAD_DIM]
    positions, slots = sections(metadata, layout[KV_GROUP])[:2]
    qk_width, vector_end = width - kv_heads * head_dim, head_dim - head_dim % WIDTH
    while next_task(ctx, metadata[NUM_TOKENS]):
        token = ctx[TASK_ID]
        row, slot = at(qkv, token * width), slots[token]
        for start in range(0, qk_width, head_dim):
            _rotate(at(row, start), at(rotations, positions[token] * rotary_dim), rotary_dim // 2)
        for head in range(kv_heads if slot >= 0 else 0):
            page = page_of_slot(cache, layout, head, slot)
            key, value = (
                at(row, qk_width - (kv_heads - head) * head_dim),
                at(row, qk_width + head * head_dim),
            )
            keys = at(page, slot % PAGE_SIZE)
            values = at(page, head_dim * PAGE_SIZE + slot % PAGE_SIZE * padded_head_dim(head_dim))
            for d in range(0, vector_end, WIDTH):
                vector.scatter(at(keys, d * PAGE_SIZE), PAGE_SIZE, load(at(key, d)))
                vector.scatter(at(values, d), 1, load(at(value, d)))
            for d in range(vector_end, head_dim):
                vector.scatter(at(keys, d * PAGE_SIZE), 0, splat(key[d]))
                vector.scatter(at(values, d), 0, splat(value[d]))


@entry_point
def rope(
    ctx: Any,
    metadata: Any,
    qkv: Any,
    width: int,
    rotations: Any,
    rotary_dim: int,
    head_dim: int,
    heads: int,
) -> None:
    """Apply RoPE to the first `heads` heads, without writing the KV cache."""
    positions = sections(metadata, 0)[0]
    while next_task(ctx, metadata[NUM_TOKENS]):
        row, cos_sin = (
            at(qkv, ctx[TASK_ID] * width),
            at(rotations, positions[ctx[TASK_ID]] * rotary_dim),
        )
        for head in range(heads):
            _rotate(at(row, head * head_dim), cos_sin, rotary_dim // 2)


@entry_point
def scale_queries(
    ctx: Any, metadata: Any, qkv: Any, width: int, query_width: int, scales: Any
) -> None:
    """Multiply each token's queries by its position's scale."""
    positions = sections(metadata, 0)[0]
    while next_task(ctx, metadata[NUM_TOKENS]):
        row, scale = at(qkv, ctx[TASK_ID] * width), scales[positions[ctx[TASK_ID]]]
        for d in range(query_width):
            row[d] *= scale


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
def soft_cap(ctx: Any, metadata: Any, x: Any, cap: Any, out: Any, width: int) -> None:
    vector_end = width - width % WIDTH
    while next_task(ctx, metadata[NUM_TOKENS]):
        row, result = at(x, ctx[TASK_ID] * width), at(out, ctx[TASK_ID] * width)
        for d in range(0, vector_end, WIDTH):
            store(at(result, d), vector.soft_cap(load(at(row, d)), cap[0]))
        for d in range(vector_end, width):
            result[d] = vector.first(vector.soft_cap(splat(row[d]), cap[0]))


def add_act_mul(
    graph: CpuGraph,
    gate_up: Floats,
    activation: Activation,
    up: Floats | None = None,
    rows_per_token: int = 1,
) -> Floats:
    up = gate_up[:, gate_up.shape[1] // 2 :] if up is None else up
    out, fields = graph.buffer(*up.shape), np.array(activation, np.float32)
    halves = gate_up, gate_up.shape[1], *strided(up)
    graph.add(act_mul, rows_per_token, *halves, fields, out, up.shape[1])
    return out


@entry_point
def act_mul(
    ctx: Any,
    metadata: Any,
    rows_per_token: int,
    gates: Any,
    gate_stride: int,
    ups: Any,
    up_stride: int,
    activation: Any,
    out: Any,
    width: int,
) -> None:
    """`activation` points to the fields of an `Activation`, in float32."""
    vector_end = width - width % WIDTH
    while next_task(ctx, metadata[NUM_TOKENS] * rows_per_token):
        row = ctx[TASK_ID]
        gate, up = at(gates, row * gate_stride), at(ups, row * up_stride)
        result = at(out, row * width)
        for d in range(0, vector_end, WIDTH):
            store(at(result, d), _activate(load(at(gate, d)), activation))
        for d in range(vector_end, width):
            result[d] = vector.first(_activate(splat(gate[d]), activation))
        # In a loop of its own, since AVX2 has too few registers for both.
        limit, up_offset = activation[2], activation[3]
        for d in range(width):
            clamped = limit if up[d] > limit else -limit if up[d] < -limit else up[d]
            result[d] *= clamped + up_offset


@inline
def _activate(gate: Vector, activation: Pointer) -> Vector:
    linear, cubic, limit = activation[0], activation[1], activation[2]
    gate = vector.minimum(splat(limit), gate)
    slope = vector.fma(splat(cubic) * gate, gate, splat(linear))
    decay = vector.exp(splat(0.0) - vector.maximum(slope * gate, splat(-80.0)))
    return gate / (splat(1.0) + decay)


def add_gate(graph: CpuGraph, x: Floats, gates: Floats, silu: bool, addend: Floats | None) -> None:
    addend_args = (x, 0) if addend is None else (addend, 1)
    graph.add(apply_gate, x, x.shape[1], *strided(gates), gates.shape[1], int(silu), *addend_args)


@entry_point
def apply_gate(
    ctx: Any,
    metadata: Any,
    x: Any,
    width: int,
    gates: Any,
    gate_stride: int,
    gate_width: int,
    silu: int,
    addend: Any,
    has_addend: int,
) -> None:
    vector_end = width - width % WIDTH if gate_width > 1 else 0
    while next_task(ctx, metadata[NUM_TOKENS]):
        token = ctx[TASK_ID]
        row, gate = at(x, token * width), at(gates, token * gate_stride)
        for d in range(0, vector_end, WIDTH):
            store(at(row, d), load(at(row, d)) * _gate_factor(load(at(gate, d)), silu))
        for d in range(vector_end, gate_width):
            factor = vector.first(_gate_factor(splat(gate[d]), silu))
            for column in range(d, d + 1 if gate_width > 1 else width):
                row[column] *= factor
        addend_row = at(addend, token * width)
        for d in range(width if has_addend else 0):
            row[d] += addend_row[d]


@inline
def _gate_factor(gate: Vector, silu: int) -> Vector:
    return vector.silu(gate) if silu else vector.sigmoid(gate)
