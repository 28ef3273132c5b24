"""The causal depthwise convolution before the delta rule.

A task is a block of one sequence's channels. The state holds earlier inputs as they were, so an
output has the same bits whether its inputs come from the state or from the batch.
"""

import math
from typing import Any

from warmroute_kernels.cpu.graph import CpuGraph, strided
from warmroute_kernels.cpu.memory import Floats
from warmroute_kernels.cpu.metadata import num_states, sequence_state, snapshot_of
from warmroute_kernels.cpu.recurrent.layout import (
    CHANNELS,
    CONV_WIDTH,
    MATRIX_TILES,
    TILE_FLOATS,
    state_arguments,
    tile_of,
)
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import entry_point, jit
from warmroute_kernels.cpu.simd.tile import prefetch
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, load, splat, store
from warmroute_kernels.cpu.work_stealing import TASK_ID, next_task
from warmroute_kernels.state_layout import LayerState

_MAX_BLOCK = 256  # channels


def add_short_conv(graph: CpuGraph, x: Floats, weight: Floats, state: LayerState) -> Floats:
    heads = state.heads
    out = graph.buffer(len(x), heads.channels)
    block = math.gcd(_MAX_BLOCK, heads.channels, heads.tile_floats)  # so that none spans two tiles
    graph.add(short_conv, *strided(x), weight, *state_arguments(state), block, out)
    return out


@entry_point
def short_conv(
    ctx: Any,
    metadata: Any,
    x: Any,
    stride: int,
    weight: Any,
    pool: Any,
    layout: Any,
    block: int,
    out: Any,
) -> None:
    channels, history = layout[CHANNELS], layout[CONV_WIDTH] - 1
    blocks, vector_end = channels // block, block - block % WIDTH
    while next_task(ctx, num_states(metadata) * blocks):
        sequence, channel = ctx[TASK_ID] // blocks, ctx[TASK_ID] % blocks * block
        start, end, is_new, table, snapshot = sequence_state(metadata, sequence)
        state, inputs = (pool, layout, channel), (at(x, start * stride + channel), stride, table)
        for row in range(history if is_new else 0):
            saved = _saved_input(state, table, row)
            for c in range(block):
                saved[c] = 0
        for token in range(start, end):
            total = at(out, token * channels + channel)
            for c in range(block):
                total[c] = 0
            for tap in range(history + 1):
                values = _input(state, inputs, token - start - history + tap)
                weights = at(weight, tap * channels + channel)
                for c in range(block):
                    total[c] += weights[c] * values[c]
            for c in range(0, vector_end, WIDTH):
                prefetch(at(x, (token + 2) * stride + channel + c))
                prefetch(at(total, 2 * channels + c))
                store(at(total, c), vector.silu(load(at(total, c))))
            for c in range(vector_end, block):
                total[c] = vector.first(vector.silu(splat(total[c])))
            snapshot_token, snapshot_table = snapshot_of(metadata, snapshot)
            if token == snapshot_token:
                _save(state, inputs, token + 1 - start, snapshot_table, block)
                snapshot += 1
        _save(state, inputs, end - start, table, block)


@jit
def _saved_input(state: Any, table: Pointer, row: int) -> Pointer:
    pool, layout, channel = state
    tile, offset = divmod(row * layout[CHANNELS] + channel, layout[TILE_FLOATS])
    return at(tile_of(pool, layout, table, layout[MATRIX_TILES] + tile), offset)


@jit
def _input(state: Any, inputs: Any, index: int) -> Pointer:
    """The input of the sequence's token `index` in this batch. Earlier ones are in its state."""
    x, stride, table = inputs
    if index >= 0:
        return at(x, index * stride)
    return _saved_input(state, table, state[1][CONV_WIDTH] - 1 + index)


@jit
def _save(state: Any, inputs: Any, tokens: int, table: Pointer, block: int) -> None:
    """Store the last inputs after so many tokens. The oldest goes first, so they shift in place."""
    history = state[1][CONV_WIDTH] - 1
    for row in range(history):
        source = _input(state, inputs, tokens - history + row)
        vector.copy(_saved_input(state, table, row), source, block)
