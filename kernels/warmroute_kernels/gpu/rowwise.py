"""The fused row-wise operations. A program handles BLOCK_M rows, and computes in float32."""

import triton
import triton.language as tl

from warmroute_kernels.gpu.attention import GROUP_STRIDE, HEADER_SIZE, NO_WRITE, PAGE_SIZE, soft_cap

_ELEMENTS_PER_PROGRAM = 2048


def launch_shape(rows: int, width: int, arrays: int = 1) -> tuple[int, int, int]:
    """Return the grid size, the rows per program, and the width padded to a power of two.

    A row holds that many `arrays` of `width` elements.
    """
    padded = 1 << (width - 1).bit_length()
    rows_per_program = max(1, _ELEMENTS_PER_PROGRAM // arrays // padded)
    return -(-rows // rows_per_program), rows_per_program, padded


def elementwise_shape(rows: int, width: int) -> tuple[tuple[int, int], int, int]:
    """Return the grid, and each program's rows and columns."""
    programs, rows_per_program, columns = launch_shape(rows, min(width, _ELEMENTS_PER_PROGRAM))
    return (programs, -(-width // columns)), rows_per_program, columns


@triton.jit
def row_indices(BLOCK_M: tl.constexpr) -> tl.tensor:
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
    residual_multiplier: tl.tensor,
    delta_multiplier: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row, d = row_indices(BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    offset, mask = row * WIDTH + d, (row < rows) & (d < WIDTH)
    x = tl.load(residual + offset, mask=mask, other=0.0)
    if delta is not None:
        delta_row = tl.load(delta + offset, mask=mask, other=0.0)
        kept = x.to(tl.float32) * residual_multiplier
        x = (kept + delta_row.to(tl.float32) * delta_multiplier).to(x.dtype)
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
    NORMED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A row is one of a token's HEADS heads. Only the first NORMED_HEADS are normalized."""
    row, d = row_indices(BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    mask = (row < rows) & (row % HEADS < NORMED_HEADS) & (d < HEAD_DIM)
    x = tl.load(qkv + row * HEAD_DIM + d, mask=mask, other=0.0)
    scale = tl.load(scales + row % HEADS * HEAD_DIM + d, mask=mask, other=0.0)
    tl.store(qkv + row * HEAD_DIM + d, _rms_norm(x, scale, EPS, HEAD_DIM), mask=mask)


@triton.jit(do_not_specialize=["rows", "table_row"])
def rope_write(
    qkv: tl.tensor,
    rotations: tl.tensor,
    cache: tl.tensor,
    query_scales: tl.tensor,
    metadata: tl.tensor,
    rows: tl.tensor,
    table_row: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    ROTATED_PAIRS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """NeoX-style RoPE, fused with the KV cache write. A row is one head of one token.

    A column is a pair of values. Those beyond the ROTATED_PAIRS turn by an angle of 0.
    """
    row, d = row_indices(BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = row // (Q_HEADS + 2 * KV_HEADS), row % (Q_HEADS + 2 * KV_HEADS)
    position = tl.load(metadata + HEADER_SIZE + 2 * token, mask=row < rows, other=0)
    table = tl.load(metadata + HEADER_SIZE + 2 * token + 1, mask=row < rows, other=NO_WRITE)
    mask, pointer = (row < rows) & (d < HALF_DIM), qkv + row * 2 * HALF_DIM
    rope_mask = mask & (head < Q_HEADS + KV_HEADS)
    first, second, rotated = d, d + HALF_DIM, rope_mask
    if ROTATED_PAIRS < HALF_DIM:
        first = d + tl.where(d < ROTATED_PAIRS, 0, ROTATED_PAIRS)
        second = d + tl.where(d < ROTATED_PAIRS, ROTATED_PAIRS, HALF_DIM)
        rotated &= d < ROTATED_PAIRS
    x1 = tl.load(pointer + first, mask=mask, other=0.0).to(tl.float32)
    x2 = tl.load(pointer + second, mask=mask, other=0.0).to(tl.float32)

    cos_sin = rotations + position * 2 * ROTATED_PAIRS + d
    cos = tl.load(cos_sin, mask=rotated, other=1.0).to(tl.float32)
    sin = tl.load(cos_sin + ROTATED_PAIRS, mask=rotated, other=0.0).to(tl.float32)
    if query_scales is not None:
        scale = tl.load(query_scales + position, mask=(row < rows) & (head < Q_HEADS), other=1.0)
        cos, sin = cos * scale, sin * scale
    y1 = (x1 * cos - x2 * sin).to(qkv.dtype.element_ty)
    y2 = (x2 * cos + x1 * sin).to(qkv.dtype.element_ty)
    tl.store(pointer + first, y1, mask=rope_mask)
    tl.store(pointer + second, y2, mask=rope_mask)

    if cache is not None:
        write_cache = (table != NO_WRITE) & (head >= Q_HEADS)
        tables = metadata + table_row * tl.load(metadata + GROUP_STRIDE)
        page = tl.load(tables + table + position // PAGE_SIZE, mask=write_cache, other=0)
        slot = tl.where(head < Q_HEADS + KV_HEADS, 0, PAGE_SIZE) + position % PAGE_SIZE
        # KV_HEADS divides Q_HEADS, so `head % KV_HEADS` is the KV head's index.
        vector = slot * KV_HEADS + head % KV_HEADS
        target = cache + page.to(tl.int64) * PAGE_STRIDE + vector * 2 * HALF_DIM
        tl.store(target + first, y1.to(cache.dtype.element_ty), mask=mask & write_cache)
        tl.store(target + second, y2.to(cache.dtype.element_ty), mask=mask & write_cache)


@triton.jit(do_not_specialize=["rows"])
def act_mul(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row, d = row_indices(BLOCK_M), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < rows) & (d < WIDTH)
    gate = tl.load(gates + row * GATE_STRIDE + d, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(ups + row * UP_STRIDE + d, mask=mask, other=0.0).to(tl.float32)
    result = gated(gate, up, LINEAR, CUBIC, LIMIT, UP_OFFSET)
    tl.store(out + row * WIDTH + d, result.to(out.dtype.element_ty), mask=mask)


@triton.jit
def gated(
    gate: tl.tensor,
    up: tl.tensor,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> tl.tensor:
    """The gated unit with the fields of an `Activation`, in float32."""
    if LIMIT < 1e30:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    exponent = gate * (LINEAR + CUBIC * gate * gate) if CUBIC != 0 else gate * LINEAR
    return tl.div_rn(gate, 1 + tl.exp(-exponent)) * (up + UP_OFFSET)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, 1 + tl.exp(-x))


@triton.jit(do_not_specialize=["rows"])
def apply_gate(
    x: tl.tensor,
    gates: tl.tensor,
    addend: tl.tensor,
    rows: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    ONE_GATE: tl.constexpr,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row, d = row_indices(BLOCK_M), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offset, mask = row * WIDTH + d, (row < rows) & (d < WIDTH)
    if ONE_GATE:
        gate = tl.load(gates + row * GATE_STRIDE, mask=row < rows, other=0.0).to(tl.float32)
    else:
        gate = tl.load(gates + row * GATE_STRIDE + d, mask=mask, other=0.0).to(tl.float32)
    y = tl.load(x + offset, mask=mask, other=0.0).to(tl.float32)
    y *= gate * sigmoid(gate) if SILU else sigmoid(gate)
    if addend is not None:
        y += tl.load(addend + offset, mask=mask, other=0.0).to(tl.float32)
    tl.store(x + offset, y.to(x.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["rows"])
def cap_logits(
    logits: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row, d = row_indices(BLOCK_M), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < rows) & (d < WIDTH)
    x = tl.load(logits + row * WIDTH + d, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + d, soft_cap(x, CAP), mask=mask)
