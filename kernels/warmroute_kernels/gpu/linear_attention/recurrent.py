"""The gated delta rule a token at a time, for decodes. It reads and writes each state once."""

import triton
import triton.language as tl

from warmroute_kernels.gpu.linear_attention.common import (
    SEGMENT_FIELDS,
    SEQUENCE_FIELDS,
    SHORT,
    inverse_norm,
    load_gates,
    locate,
)


@triton.jit(do_not_specialize=["first_tile"])
def recur(
    qkv: tl.tensor,
    gates: tl.tensor,
    decay: tl.tensor,
    out: tl.tensor,
    metadata: tl.tensor,
    pool: tl.tensor,
    first_tile: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    TILES_PER_PAGE: tl.constexpr,
    TILE_FLOATS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program holds one tile of a head's matrix in registers, for one short sequence at once."""
    columns: tl.constexpr = TILE_FLOATS // K_DIM
    channels: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    tile, head = first_tile + tl.program_id(0), tl.program_id(0) // (V_DIM // columns)
    d, column = tl.arange(0, BLOCK_K), tl.arange(0, columns)
    cells, in_tile = d[:, None] * columns + column[None, :], d[:, None] < K_DIM
    query, value = head // (V_HEADS // K_HEADS) * K_DIM + d, tl.program_id(0) * columns + column

    sequences = metadata + tl.load(metadata + SHORT + 1)
    for index in range(tl.program_id(1), tl.load(metadata + SHORT), tl.num_programs(1)):
        sequence = sequences + SEQUENCE_FIELDS * index
        table, has_state = metadata + tl.load(sequence + 2), tl.load(sequence + 3) > 0
        source = locate(pool, table, tile, PAGE_STRIDE, TILES_PER_PAGE, TILE_FLOATS)
        state = tl.load(source + cells, mask=has_state & in_tile, other=0.0)
        for offset in range(tl.load(sequence + 4), tl.load(sequence + 5), SEGMENT_FIELDS):
            segment = metadata + offset
            table = metadata + tl.load(segment + 2)
            target = locate(pool, table, tile, PAGE_STRIDE, TILES_PER_PAGE, TILE_FLOATS)
            for position in range(tl.load(segment), tl.load(segment + 1)):
                token = tl.cast(position, tl.int64)
                row = qkv + token * channels
                q = tl.load(row + query, mask=d < K_DIM, other=0.0).to(tl.float32)
                k = tl.load(row + K_HEADS * K_DIM + query, mask=d < K_DIM, other=0.0).to(tl.float32)
                v = tl.load(row + 2 * K_HEADS * K_DIM + value).to(tl.float32)
                beta, log_decay = load_gates(
                    gates + token * GATE_STRIDE, decay, head, True, V_HEADS
                )
                key = (k * inverse_norm(k))[:, None]
                state *= tl.exp(log_decay)
                state += key * (beta * (v - tl.sum(key * state, 0)))[None, :]
                y = tl.sum(q[:, None] * state, 0) * (inverse_norm(q) * K_DIM**-0.5)
                tl.store(out + token * (V_HEADS * V_DIM) + value, y.to(out.dtype.element_ty))
            tl.debug_barrier()  # several threads may have loaded one float
            tl.store(target + cells, state, mask=in_tile)
