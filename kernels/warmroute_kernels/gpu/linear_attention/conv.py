"""The short causal convolution, whose history is part of the recurrent state."""

import triton
import triton.language as tl

from warmroute_kernels.gpu.linear_attention.common import (
    CHUNK_FIELDS,
    CHUNKS,
    LONG,
    SEGMENT_FIELDS,
    SEQUENCE_FIELDS,
    SHORT,
    locate,
)
from warmroute_kernels.gpu.rowwise import sigmoid


@triton.jit(do_not_specialize=["first_tile"])
def short_conv(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    metadata: tl.tensor,
    pool: tl.tensor,
    first_tile: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    TILES_PER_PAGE: tl.constexpr,
    TILE_FLOATS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    LEADING: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """A program takes BLOCK_C channels, of some sequences and then of some chunks.

    A sequence's task computes its LEADING tokens, which are all that can reach the history, and
    then replaces the history. So only one program touches it. The chunks' tasks do the rest.
    BLOCK_C divides CHANNELS and TILE_FLOATS, so its part of a history's row lies in one tile.
    """
    first_channel, channel = tl.program_id(0) * BLOCK_C, tl.arange(0, BLOCK_C)
    x, weight, out = x + first_channel, weight + first_channel, out + first_channel
    sequences = metadata + tl.load(metadata + SHORT + 1)  # the long ones follow the short
    count = tl.load(metadata + SHORT) + tl.load(metadata + LONG)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        sequence = sequences + SEQUENCE_FIELDS * index
        begin, table = tl.load(sequence), metadata + tl.load(sequence + 2)
        has_history = tl.load(sequence + 3) > 0
        history: tl.tuple = ()
        for row in tl.static_range(WIDTH - 1):
            at = row * CHANNELS + first_channel
            tile = first_tile + at // TILE_FLOATS
            source = locate(pool, table, tile, PAGE_STRIDE, TILES_PER_PAGE, TILE_FLOATS)
            source += tl.multiple_of(at % TILE_FLOATS, BLOCK_C)
            history += (tl.load(source + channel, has_history, other=0.0),)
        tl.debug_barrier()  # several threads may have loaded one float

        for token in range(begin, tl.minimum(tl.load(sequence + 1), begin + LEADING)):
            y = tl.zeros([BLOCK_C], tl.float32)
            for tap in tl.static_range(WIDTH):
                value = _input(history, x + channel, begin, token - begin + tap, X_STRIDE, WIDTH)
                y += value * tl.load(weight + tap * CHANNELS + channel)
            y *= sigmoid(y)
            tl.store(out + tl.cast(token, tl.int64) * CHANNELS + channel, y)

        for segment in range(tl.load(sequence + 4), tl.load(sequence + 5), SEGMENT_FIELDS):
            done = tl.load(metadata + segment + 1) - begin
            table = metadata + tl.load(metadata + segment + 2)
            for row in tl.static_range(WIDTH - 1):
                value = _input(history, x + channel, begin, done + row, X_STRIDE, WIDTH)
                at = row * CHANNELS + first_channel
                tile = first_tile + at // TILE_FLOATS
                target = locate(pool, table, tile, PAGE_STRIDE, TILES_PER_PAGE, TILE_FLOATS)
                tl.store(target + tl.multiple_of(at % TILE_FLOATS, BLOCK_C) + channel, value)

    chunks = metadata + tl.load(metadata + CHUNKS + 1)
    for index in range(tl.program_id(1), tl.load(metadata + CHUNKS), tl.num_programs(1)):
        chunk, columns = chunks + CHUNK_FIELDS * index, channel[None, :]
        end = tl.load(chunk + 1)
        for start in range(tl.maximum(tl.load(chunk), tl.load(chunk + 2) + LEADING), end, BLOCK_T):
            tokens = (start + tl.arange(0, BLOCK_T)[:, None]).to(tl.int64)
            total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
            for tap in tl.static_range(WIDTH):
                rows = x + (tokens + tap - (WIDTH - 1)) * X_STRIDE
                values = tl.load(rows + columns, mask=tokens < end, other=0.0).to(tl.float32)
                total += values * tl.load(weight + tap * CHANNELS + channel)[None, :]
            tl.store(out + tokens * CHANNELS + columns, total * sigmoid(total), mask=tokens < end)


@triton.jit
def _input(
    history: tl.tuple,
    x: tl.tensor,
    begin: tl.tensor,
    index: tl.tensor,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One of a sequence's inputs, which are its history's rows and then its tokens from `begin`."""
    token = (begin + index - (WIDTH - 1)).to(tl.int64)
    value = tl.load(x + token * X_STRIDE, mask=token >= begin, other=0.0).to(tl.float32)
    for row in tl.static_range(WIDTH - 1):
        value = tl.where(index == row, history[row], value)
    return value
