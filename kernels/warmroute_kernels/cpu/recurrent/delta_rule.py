"""The gated delta rule, in its recurrent form for prefill as well as decode.

A task is one tile of one sequence's state. Each panel of its columns stays in L1 while the tokens
go by, and takes one pass for each. A token's arithmetic is the same wherever a chunk begins, so the
bits are too, which the chunked form's matmuls could not give.
"""

from typing import Any

import numpy as np

from warmroute_kernels.cpu.graph import CpuGraph, strided
from warmroute_kernels.cpu.memory import Floats
from warmroute_kernels.cpu.metadata import NUM_TOKENS, num_states, sequence_state, snapshot_of
from warmroute_kernels.cpu.recurrent import panel
from warmroute_kernels.cpu.recurrent.layout import (
    KEY_HEADS,
    KEY_SIZE,
    MATRIX_TILES,
    TILE_COLUMNS,
    VALUE_HEADS,
    VALUE_SIZE,
    state_arguments,
    tile_of,
)
from warmroute_kernels.cpu.rowwise import sum_of_squares
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import entry_point, inline, jit
from warmroute_kernels.cpu.simd.tile import prefetch
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, load, splat, store
from warmroute_kernels.cpu.work_stealing import TASK_ID, next_task
from warmroute_kernels.state_layout import LayerState

_EPS = 1e-6


def add_delta_rule(
    graph: CpuGraph, qkv: Floats, gates: Floats, decay: Floats, state: LayerState
) -> Floats:
    heads, (pool, layout) = state.heads, state_arguments(state)
    qk = graph.buffer(len(qkv), 2 * heads.key * heads.key_size)
    factors = graph.buffer(len(qkv), 2 * _padded.py_func(heads.value))
    graph.add(prepare, *strided(qkv), *strided(gates), decay, layout, qk, factors)
    values, out = qkv[:, qk.shape[1] :], graph.buffer(len(qkv), heads.value * heads.value_size)
    graph.add(delta_rule, qk, *strided(values), factors, pool, layout, out)
    return out


@entry_point
def prepare(
    ctx: Any,
    metadata: Any,
    qkv: Any,
    stride: int,
    gates: Any,
    gate_stride: int,
    decay: Any,
    layout: Any,
    qk: Any,
    factors: Any,
) -> None:
    """Compute what a head's tiles share. A task is one token.

    `qk` gets the normalized queries and keys, as [key heads, tokens, 2, key size]. A token has
    two padded rows in `factors`: each value head's beta, and the share of its matrix that it keeps.
    """
    tokens, key_heads, size = metadata[NUM_TOKENS], layout[KEY_HEADS], layout[KEY_SIZE]
    heads = layout[VALUE_HEADS]
    while next_task(ctx, tokens):
        token = ctx[TASK_ID]
        for head in range(key_heads):
            query = at(qkv, token * stride + head * size)
            target = at(qk, (head * tokens + token) * 2 * size)
            _l2_norm(query, size, 1 / np.sqrt(size), target)
            _l2_norm(at(query, key_heads * size), size, 1.0, at(target, size))
        row = at(factors, token * 2 * _padded(heads))
        _gate_factors(at(gates, token * gate_stride), decay, heads, row, at(row, _padded(heads)))


@inline
def _padded(heads: int) -> int:
    return heads + -heads % WIDTH


@jit
def _gate_factors(gates: Pointer, decay: Pointer, heads: int, beta: Pointer, kept: Pointer) -> None:
    """A loop for each function, since AVX2 has too few registers for two.

    softplus(x) is max(x, 0) + log1p(exp(-|x|)).
    """
    a, bias = at(gates, heads), at(decay, heads)
    for head in range(heads):
        beta[head], kept[head] = gates[head], -abs(a[head] + bias[head])
    for head in range(0, heads, WIDTH):
        store(at(beta, head), vector.sigmoid(load(at(beta, head))))
    _exp_in_place(kept, heads)
    for head in range(0, heads, WIDTH):
        store(at(kept, head), vector.log1p(load(at(kept, head))))
    for head in range(heads):
        kept[head] = -decay[head] * (max(a[head] + bias[head], np.float32(0)) + kept[head])
    _exp_in_place(kept, heads)


@inline
def _exp_in_place(row: Pointer, size: int) -> None:
    for d in range(0, size, WIDTH):
        store(at(row, d), vector.exp(load(at(row, d))))


@jit
def _l2_norm(x: Pointer, size: int, scale: float, out: Pointer) -> None:
    factor = np.float32(scale / np.sqrt(sum_of_squares(x, size) + _EPS))
    for d in range(size):
        out[d] = x[d] * factor


@entry_point
def delta_rule(
    ctx: Any,
    metadata: Any,
    qk: Any,
    values: Any,
    stride: int,
    factors: Any,
    pool: Any,
    layout: Any,
    out: Any,
) -> None:
    tiles, columns = layout[MATRIX_TILES], layout[TILE_COLUMNS]
    vector_end = columns - columns % WIDTH
    operands = metadata, qk, values, stride, factors, pool, layout, out
    while next_task(ctx, num_states(metadata) * tiles):
        sequence, tile = divmod(ctx[TASK_ID], tiles)
        for column in range(0, vector_end, WIDTH):
            _run_panel(operands, sequence, tile, column, np.intp(WIDTH))
        for column in range(vector_end, columns):
            _run_panel(operands, sequence, tile, column, np.intp(1))


@inline
def _run_panel(operands: Any, sequence: int, tile: int, column: int, lanes: int) -> None:
    """Take `lanes` of a tile's columns through a sequence's tokens.

    Each call is inlined with a constant `lanes`, so its loops have no branch on that.
    """
    metadata, qk, values, stride, factors, pool, layout, out = operands
    start, end, is_new, table, snapshot = sequence_state(metadata, sequence)
    heads, size, columns = layout[VALUE_HEADS], layout[KEY_SIZE], layout[TILE_COLUMNS]
    channel, out_stride = tile * columns + column, heads * layout[VALUE_SIZE]
    head = channel // layout[VALUE_SIZE]
    queries = at(qk, head * layout[KEY_HEADS] // heads * metadata[NUM_TOKENS] * 2 * size)
    matrix, shape = at(tile_of(pool, layout, table, tile), column), (size, columns, lanes)
    if is_new:
        panel.clear(matrix, shape)

    # The first and last passes fetch a panel's worth of the next tile, a half each.
    ahead = at(tile_of(pool, layout, table, min(tile + 1, layout[MATRIX_TILES] - 1)), column * size)
    recalled = panel.recall(matrix, shape, at(queries, (2 * start + 1) * size), ahead)
    for token in range(start, end):
        value, result = at(values, token * stride + channel), at(out, token * out_stride + channel)
        prefetch(at(value, 2 * stride))
        prefetch(at(result, 2 * out_stride))
        factor = at(factors, 2 * token * _padded(heads) + head)
        beta, kept = factor[0], factor[_padded(heads)]
        error = splat(beta) * (panel.load_row(value, lanes) - splat(kept) * recalled)
        query, key = at(queries, 2 * token * size), at(queries, (2 * token + 1) * size)
        if token + 1 < end:
            next_key = fetched = at(key, 2 * size)
        else:
            next_key, fetched = key, at(ahead, size // 2 * WIDTH)
        output, recalled = panel.update(matrix, shape, (kept, error, key, query, next_key), fetched)
        panel.store_row(result, lanes, output)
        snapshot_token, snapshot_table = snapshot_of(metadata, snapshot)
        if token == snapshot_token:
            panel.copy(at(tile_of(pool, layout, snapshot_table, tile), column), matrix, shape)
            snapshot += 1
