"""The fused row-wise operations. A program handles BLOCK_M rows, and computes in float32."""

import triton
import triton.language as tl

from warmroute_kernels.gpu.attention import HEADER_SIZE, PAGE_SIZE


@triton.jit
def _row_indices(BLOCK_M: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]


@triton.jit
def _rms_norm(x: tl.tensor, scale: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    x32 = x.to(tl.float32)
    x32 *= tl.rsqrt(tl.div_rn(tl.sum(x32 * x32, 1), 1.0 * WIDTH) + EPS)[:, None]
    return (x32.to(x.dtype).to(tl.float32) * scale.to(tl.float32)).to(x.dtype)


@triton.jit(do_not_specialize=["rows"])
def add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row, d = _row_indices(BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    offset, mask = row * WIDTH + d, (row < rows) & (d < WIDTH)
    x = tl.load(residual + offset, mask=mask, other=0.0)
    if delta is not None:
        delta_row = tl.load(delta + offset, mask=mask, other=0.0)
        x = (x.to(tl.float32) + delta_row.to(tl.float32)).to(x.dtype)
        tl.store(residual + offset, x, mask=mask)
    scales = tl.load(scale + d, mask=d < WIDTH, other=0.0)
    tl.store(out + offset, _rms_norm(x, scales, EPS, WIDTH), mask=mask)


@triton.jit(do_not_specialize=["rows"])
def norm_heads(
    qkv: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    QK_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A row is one of a token's HEADS heads. Only the first QK_HEADS are normalized."""
    row, d = _row_indices(BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    mask = (row < rows) & (row % HEADS < QK_HEADS) & (d < HEAD_DIM)
    x = tl.load(qkv + row * HEAD_DIM + d, mask=mask, other=0.0)
    scale = tl.load(scales + row % HEADS * HEAD_DIM + d, mask=mask, other=0.0)
    tl.store(qkv + row * HEAD_DIM + d, _rms_norm(x, scale, EPS, HEAD_DIM), mask=mask)


@triton.jit(do_not_specialize=["rows"])
def rope_write(
    qkv: tl.tensor,
    rotations: tl.tensor,
    cache: tl.tensor,
    metadata: tl.tensor,
    rows: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """NeoX-style RoPE, fused with the KV cache write. A row is one head of one token."""
    row, d = _row_indices(BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = row // (Q_HEADS + 2 * KV_HEADS), row % (Q_HEADS + 2 * KV_HEADS)
    position = tl.load(metadata + HEADER_SIZE + 2 * token, mask=row < rows, other=0)
    table = tl.load(metadata + HEADER_SIZE + 2 * token + 1, mask=row < rows, other=-1)
    mask, pointer = (row < rows) & (d < HALF_DIM), qkv + row * 2 * HALF_DIM + d
    x1 = tl.load(pointer, mask=mask, other=0.0).to(tl.float32)
    x2 = tl.load(pointer + HALF_DIM, mask=mask, other=0.0).to(tl.float32)

    rope_mask, cos_sin = mask & (head < Q_HEADS + KV_HEADS), rotations + position * 2 * HALF_DIM + d
    cos = tl.load(cos_sin, mask=rope_mask, other=1.0).to(tl.float32)
    sin = tl.load(cos_sin + HALF_DIM, mask=rope_mask, other=0.0).to(tl.float32)
    y1 = (x1 * cos - x2 * sin).to(qkv.dtype.element_ty)
    y2 = (x2 * cos + x1 * sin).to(qkv.dtype.element_ty)
    tl.store(pointer, y1, mask=rope_mask)
    tl.store(pointer + HALF_DIM, y2, mask=rope_mask)

    if cache is not None:
        write_cache = (table >= 0) & (head >= Q_HEADS)
        page = tl.load(metadata + table + position // PAGE_SIZE, mask=write_cache, other=0).to(
            tl.int64
        )
        slot = (2 * page + (head >= Q_HEADS + KV_HEADS)) * PAGE_SIZE + position % PAGE_SIZE
        # KV_HEADS divides Q_HEADS, so `head % KV_HEADS` is the KV head's index.
        target = cache + (slot * KV_HEADS + head % KV_HEADS) * 2 * HALF_DIM
        tl.store(target + d, y1.to(cache.dtype.element_ty), mask=mask & write_cache)
        tl.store(target + HALF_DIM + d, y2.to(cache.dtype.element_ty), mask=mask & write_cache)


@triton.jit(do_not_specialize=["rows"])
def silu_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row, d = _row_indices(BLOCK_M), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    pointer, mask = gate_up + row * 2 * WIDTH + d, (row < rows) & (d < WIDTH)
    gate = tl.load(pointer, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(pointer + WIDTH, mask=mask, other=0.0).to(tl.float32)
    result = tl.div_rn(gate, 1 + tl.exp(-gate)) * up
    tl.store(out + row * WIDTH + d, result.to(out.dtype.element_ty), mask=mask)
