"""The gated delta rule a chunk at a time, on tensor cores (Yang et al., arXiv 2412.06464).

Let S be the state before a chunk, and g the running sum of its tokens' log decays. Token i adds
outer(k_i, u_i) to the state, and u_i depends on the earlier ones through a triangular system:

    A = beta_i * exp(g_i - g_j) * (k_i . k_j) for j < i     T = inverse(I + A) * beta_j
    P = exp(g_i - g_j) * (q_i . k_j) for j <= i             U = T @ (V - exp(g) * K @ S)
    output = exp(g) * Q @ S + P @ U
    next S = exp(g_last) * S + K.T @ (exp(g_last - g) * U)

T and P do not depend on S, so `solve` finds them for all chunks at once. `scan` then carries S.

Sums and S are float32. Operands are bfloat16 even in a float16 model, whose range S and U could
exceed. Q and K enter the products as they are, and their norms are applied to the sums. Where keys
repeat, the rounding errors of T's rows add up over a chunk. So T, and each step towards it, is a
sum of two bfloat16 numbers.
"""

import triton
import triton.language as tl

from warmroute_kernels.gpu.linear_attention.common import (
    CHUNK_FIELDS,
    CHUNKS,
    LONG,
    SEGMENT_FIELDS,
    SEQUENCE_FIELDS,
    inverse_norm,
    load_gates,
    locate,
)

# For each token and value head, `solve` leaves a row of each matrix, and a number for each factor.
NUM_MATRICES, NUM_FACTORS = 3, 4  # P and the two parts of T; for Q @ S, K @ S, U and S
_MATRICES, _FACTORS = tl.constexpr(NUM_MATRICES), tl.constexpr(NUM_FACTORS)
# This leaves nothing of a state either. A lower one would cost the differences of g their digits.
_MIN_LOG_DECAY = tl.constexpr(-20.0)


@triton.jit
def solve(
    qkv: tl.tensor,
    gates: tl.tensor,
    decay: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    metadata: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program finds one value head's matrices and factors, for one chunk at once."""
    operand: tl.constexpr = matrices.dtype.element_ty
    channels: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    head, n, d = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    i, j = n[:, None], n[None, :]
    chunks = metadata + tl.load(metadata + CHUNKS + 1)
    count = tl.load(metadata + CHUNKS)
    # What would be hoisted out of this loop does not fit in registers.
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        begin = tl.load(chunks + CHUNK_FIELDS * index).to(tl.int64)
        length = (tl.load(chunks + CHUNK_FIELDS * index + 1) - begin).to(tl.int32)
        row = gates + begin * GATE_STRIDE + n * GATE_STRIDE
        beta, log_decay = load_gates(row, decay, head, n < length, V_HEADS)
        log_decay = tl.maximum(log_decay, _MIN_LOG_DECAY)
        g = tl.cumsum(log_decay, 0)
        g_last = tl.sum(tl.where(n == length - 1, g, 0.0))

        queries = qkv + begin * channels + head // (V_HEADS // K_HEADS) * K_DIM
        offsets, mask = i * channels + d, (i < length) & (d < K_DIM)
        q = tl.load(queries + offsets, mask=mask, other=0.0).to(operand)
        k = tl.load(queries + K_HEADS * K_DIM + offsets, mask=mask, other=0.0).to(operand)
        q_scale, k_scale = inverse_norm(q) * K_DIM**-0.5, inverse_norm(k)
        own = factors + (begin * V_HEADS + head) * _FACTORS + n * (V_HEADS * _FACTORS)
        tl.store(own, tl.exp(g) * q_scale, mask=n < length)
        tl.store(own + 1, tl.exp(g) * k_scale, mask=n < length)
        tl.store(own + 2, tl.exp(g_last - g) * k_scale, mask=n < length)
        tl.store(own + 3, tl.exp(g), mask=n < length)

        rows = matrices + (begin * V_HEADS + head) * (_MATRICES * CHUNK)
        rows += i * (V_HEADS * _MATRICES * CHUNK) + j
        weights = tl.where(j <= i, tl.exp(g[:, None] - g[None, :]), 0.0) * k_scale[None, :]
        p = _dot(q, tl.trans(k), None) * weights * q_scale[:, None]
        tl.store(rows, p.to(operand), mask=i < length)
        a = _dot(k, tl.trans(k), None) * weights * (beta * k_scale)[:, None]
        high, low = _split(_invert(a, length, operand) * beta[None, :], operand)
        tl.store(rows + CHUNK, high, mask=i < length)
        tl.store(rows + 2 * CHUNK, low, mask=i < length)


@triton.jit
def _invert(a: tl.tensor, length: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """The inverse of lower triangular `a` with ones for its diagonal. It has `length` rows.

    Each round joins the inverses of neighbouring diagonal blocks. So every value is part of the
    result, and at most 1. The series of powers of `a` would reach 1e17 where keys repeat.
    """
    i, j = tl.arange(0, a.shape[0])[:, None], tl.arange(0, a.shape[0])[None, :]
    inverse, size = tl.where(i == j, 1.0, tl.where(i == j ^ 1, -a, 0.0)), 2
    while size < length:
        corners = tl.where(i & -size == (j & -size) ^ size, a, 0.0)
        inverse -= _precise_dot(_precise_dot(inverse, corners, OPERAND), inverse, OPERAND)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["first_tile"])
def scan(
    qkv: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    metadata: tl.tensor,
    pool: tl.tensor,
    first_tile: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    TILES_PER_PAGE: tl.constexpr,
    TILE_FLOATS: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program carries one tile of a head's matrix through one long sequence at once."""
    operand: tl.constexpr = matrices.dtype.element_ty
    columns: tl.constexpr = TILE_FLOATS // K_DIM
    channels: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    tile, head = first_tile + tl.program_id(0), tl.program_id(0) // (V_DIM // columns)
    n, d, column = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)[None, :]
    cells, in_tile = d[:, None] * columns + column, (d[:, None] < K_DIM) & (column < columns)
    queries, values = qkv + head // (V_HEADS // K_HEADS) * K_DIM, qkv + 2 * K_HEADS * K_DIM
    i, value = n[:, None], tl.program_id(0) * columns + column

    sequences = metadata + tl.load(metadata + LONG + 1)
    for index in range(tl.program_id(1), tl.load(metadata + LONG), tl.num_programs(1)):
        sequence = sequences + SEQUENCE_FIELDS * index
        table, has_state = metadata + tl.load(sequence + 2), tl.load(sequence + 3) > 0
        source = locate(pool, table, tile, PAGE_STRIDE, TILES_PER_PAGE, TILE_FLOATS)
        state = tl.load(source + cells, mask=has_state & in_tile, other=0.0)
        for offset in range(tl.load(sequence + 4), tl.load(sequence + 5), SEGMENT_FIELDS):
            end = tl.load(metadata + offset + 1)
            for start in range(tl.load(metadata + offset), end, CHUNK):
                begin, length = tl.cast(start, tl.int64), tl.minimum(end - start, CHUNK)
                at, mask = i * channels + d[None, :], (i < length) & (d[None, :] < K_DIM)
                q = tl.load(queries + begin * channels + at, mask=mask, other=0.0).to(operand)
                keys = queries + K_HEADS * K_DIM + begin * channels
                k = tl.load(keys + at, mask=mask, other=0.0).to(operand)
                at, mask = i * channels + value, (i < length) & (column < columns)
                v = tl.load(values + begin * channels + at, mask=mask, other=0.0)
                rows = matrices + (begin * V_HEADS + head) * (_MATRICES * CHUNK)
                rows += i * (V_HEADS * _MATRICES * CHUNK) + n[None, :]
                first = factors + (begin * V_HEADS + head) * _FACTORS
                own, old = first + i * (V_HEADS * _FACTORS), state.to(operand)

                recalled = _dot(k, old, None) * tl.load(own + 1, mask=i < length, other=0.0)
                errors = (v.to(tl.float32) - recalled).to(operand)
                u = _dot(tl.load(rows + 2 * CHUNK, mask=i < length, other=0.0), errors, None)
                u = _dot(tl.load(rows + CHUNK, mask=i < length, other=0.0), errors, u)
                updates = (u * tl.load(own + 2, mask=i < length, other=0.0)).to(operand)
                state *= tl.load(first + (length - 1) * (V_HEADS * _FACTORS) + 3)
                state = _dot(tl.trans(k), updates, state)

                y = _dot(q, old, None) * tl.load(own, mask=i < length, other=0.0)
                y = _dot(tl.load(rows, mask=i < length, other=0.0), u.to(operand), y)
                outputs = out + begin * (V_HEADS * V_DIM) + (i * (V_HEADS * V_DIM) + value)
                tl.store(outputs, y.to(out.dtype.element_ty), mask=mask)
            table = metadata + tl.load(metadata + offset + 2)
            target = locate(pool, table, tile, PAGE_STRIDE, TILES_PER_PAGE, TILE_FLOATS)
            tl.store(target + cells, state, mask=in_tile)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, addend, input_precision="ieee")


@triton.jit
def _split(x: tl.tensor, OPERAND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    high = x.to(OPERAND)
    return high, (x - high.to(tl.float32)).to(OPERAND)


@triton.jit
def _precise_dot(a: tl.tensor, b: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """The product of float32 matrices, to 16 bits or more."""
    if tl.float32 == OPERAND:
        product = _dot(a, b, None)
    else:
        a_high, a_low = _split(a, OPERAND)
        b_high, b_low = _split(b, OPERAND)
        product = _dot(a_high, b_high, _dot(a_high, b_low, _dot(a_low, b_high, None)))
    return product
